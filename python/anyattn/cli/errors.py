"""Errors that the command reports in one line, without a traceback."""


class UsageError(Exception):
    """The options cannot work together, or not on this machine."""
