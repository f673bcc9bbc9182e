"""What anyattn needs from torch beyond its public interface."""
