"""Measuring: the cases, the float64 criterion, timing and memory."""
