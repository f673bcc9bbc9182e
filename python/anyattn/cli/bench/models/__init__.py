"""`anyattn bench --models`: whole steps of diffusion models."""
