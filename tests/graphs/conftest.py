from twins import device  # noqa: F401
