"""Whole steps of diffusion models."""
