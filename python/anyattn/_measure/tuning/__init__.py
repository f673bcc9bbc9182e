"""What `anyattn tune` measures and stores."""
