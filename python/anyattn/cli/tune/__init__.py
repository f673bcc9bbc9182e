"""`anyattn tune`."""
