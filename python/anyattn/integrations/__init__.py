"""Adapters for other libraries. Each submodule imports its library, so this package imports none of them."""
