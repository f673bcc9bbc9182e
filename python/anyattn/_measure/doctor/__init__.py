"""What `anyattn doctor` looks at, checks and compiles."""
