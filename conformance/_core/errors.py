"""The error for bad input."""


class InputError(ValueError):
    """The user's input cannot be used. The command prints the message on one line and exits 2."""
