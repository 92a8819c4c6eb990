"""Defines the errors whose text is written for the user, and is shown without a traceback."""


class GpustreamError(Exception):
    """This is the base class of every error that gpustream raises on purpose."""


class DriverUnavailable(GpustreamError):
    """No GPU can be read through the driver that was asked for."""


class DriverAbsent(DriverUnavailable):
    """The vendor's library is not installed, as on any node without that vendor's GPUs."""


class NoAgent(GpustreamError):
    """No agent is running in the usual places, or none that this user may talk to."""


class Unproven(GpustreamError):
    """A check of a sink found nothing wrong, but only a real write could show that it works."""


class UnknownName(GpustreamError, LookupError):
    """No field, group, GPU or driver has the name that was given."""


class DuplicateName(GpustreamError, ValueError):
    """The name for a new group is already in use."""


class WatchClosed(GpustreamError):
    """The watch has been stopped, or its connection closed, so no new sample will come."""


def describe(error: BaseException) -> str:
    """Return one line that describes any exception to a user.

    The exception's type is included, unless its text was written for users or is about a file.
    """
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    text = " ".join(str(error).split())
    if isinstance(error, GpustreamError):
        return text
    if isinstance(error, OSError) and error.strerror and error.filename:
        return f"{error.filename}: {error.strerror}"
    name = type(error).__name__
    return text if text.startswith(name) else f"{name}: {text}".removesuffix(": ")
