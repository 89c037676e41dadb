"""The error that users see."""


class StrataError(ValueError):
    """Bad input or an unfit machine. The message names the cause and the fix, and is shown without a traceback."""
