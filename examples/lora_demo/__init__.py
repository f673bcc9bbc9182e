"""The parts that the examples share."""


class InputError(Exception):
    """The options or the files that they name cannot be used. Reported in one line, without a traceback."""
