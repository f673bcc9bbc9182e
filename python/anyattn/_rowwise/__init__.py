"""The operators around attention that work on one token at a time: norms, rotations, modulation and gates."""
