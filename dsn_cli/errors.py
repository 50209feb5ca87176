"""The exception that `dsn` prints without a traceback, its warning, and an exit code."""

EXIT_INTERRUPTED = 130  # after Ctrl-C or SIGTERM


class DsnError(ValueError):
    """An error that the user can fix. The message names the cause and the remedy."""


class DsnWarning(UserWarning):
    """The library omitted or imputed data, or suspects a leak. Commands print this as a note."""
