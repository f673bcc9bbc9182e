"""`anyattn install-node`."""
