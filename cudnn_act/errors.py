"""The library's exceptions. A wrong call raises a plain ``TypeError`` or ``ValueError``."""

import reprlib

_SHORT = reprlib.Repr()
_SHORT.maxlevel, _SHORT.maxstring, _SHORT.maxother = 2, 80, 80


def shown(value: object) -> str:
    """The ``repr`` of a caller's value for an error message, cut short if it is long."""
    return _SHORT.repr(value)


class Error(RuntimeError):
    """Base of every exception that this library defines."""


class BackendUnavailableError(Error):
    """A backend cannot run here. The message says what to install."""


class ClosedError(Error):
    """A descriptor, layer or stream was used after it was closed."""


class CudnnError(Error):
    """A cuDNN call returned a status other than success."""

    def __init__(self, function: str, status: int, name: str, detail: str = "") -> None:
        super().__init__(function, status, name, detail)
        self.function = function
        self.status = status
        self.name = name
        self.detail = detail

    def __str__(self) -> str:
        summary = f"{self.function} failed with {self.name} ({self.status})"
        return f"{summary}: {self.detail}" if self.detail else summary


class TooLargeError(ValueError):
    """A formula has more arrays or operations than one kernel takes. Users see a ``ValueError``."""
