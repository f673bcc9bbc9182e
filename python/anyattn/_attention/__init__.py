"""The attention operator on torch tensors."""
