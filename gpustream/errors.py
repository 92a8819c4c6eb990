"""Errors whose text is written for the user, and is shown without a traceback."""


class GpustreamError(Exception):
    """The base of every error that gpustream raises on purpose."""


class DriverUnavailable(GpustreamError):
    """No GPU can be read through the driver that was asked for."""


class DriverAbsent(DriverUnavailable):
    """The vendor's library is not installed, as on any node without its GPUs."""


class NoAgent(GpustreamError):
    """None is running where agents are looked for, or none that this user may talk to."""


class Unproven(GpustreamError):
    """A probe has found nothing wrong, but only a write could show that all is right."""


class UnknownName(GpustreamError, LookupError):
    """No field, group, GPU or driver goes by this name."""


class DuplicateName(GpustreamError, ValueError):
    """A group of this name exists already."""


class WatchClosed(GpustreamError):
    """The watch was unwatched, or its connection closed, so nothing new will come."""


def describe(error: BaseException) -> str:
    """One line about any exception: the text alone where it was written for users."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    text = " ".join(str(error).split())
    if isinstance(error, GpustreamError):
        return text
    if isinstance(error, OSError) and error.strerror and error.filename:
        return f"{error.filename}: {error.strerror}"
    name = type(error).__name__
    return text if text.startswith(name) else f"{name}: {text}".removesuffix(": ")
