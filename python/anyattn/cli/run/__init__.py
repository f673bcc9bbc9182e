"""`anyattn run`: an unmodified script, and every Python process that it starts, with attention routed here."""
