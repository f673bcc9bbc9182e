"""`anyattn bench`: anyattn beside PyTorch's attention back ends, on the shapes of real diffusion models."""
