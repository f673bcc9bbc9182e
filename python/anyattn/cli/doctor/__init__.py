"""`anyattn doctor`: checks this machine, and warms the kernel cache."""
