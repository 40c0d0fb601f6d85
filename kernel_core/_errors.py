"""Every error and warning that the dispatcher raises."""

import sys
import traceback
import warnings
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from types import FrameType
from typing import Any

from .stored import public

_PACKAGE = str(Path(__file__).parent / "_")
_MACHINERY = ("kernel_core", "torch", "pluggy", "importlib", "importlib_metadata", "contextlib")


@public
class KernelCoreError(Exception):
    """Base of every error that kernel-core raises."""


@public
class UnknownOpError(KernelCoreError, LookupError, AttributeError):
    """No op has that name."""


@public
class BackendError(KernelCoreError, ValueError):
    """A backend that was asked for is unknown or cannot run here."""


@public
class ArgumentError(KernelCoreError, TypeError, ValueError):
    """An argument breaks the contract of the op or function that it was given to."""


@public
class NoKernelError(KernelCoreError, RuntimeError):
    """No kernel may run this call. The message gives each candidate's reason."""


@public
class KernelUnavailable(KernelCoreError):
    """Raised by a kernel, before it writes anything, to have the next kernel serve this call signature."""


@public
class PluginWarning(UserWarning):
    """A plugin, or a setting that names one, could not be used."""


@public
class FallbackWarning(UserWarning):
    """The reference ran on an accelerator because no optimized kernel could."""


@public
class ProfileWarning(UserWarning):
    """A profile no longer fits this machine, or could not be made as it was asked for."""


def warn_caller(message: str, category: type[Warning]) -> None:
    """Warn at the first line outside this package."""
    frame: FrameType | None = sys._getframe()
    depth = 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, depth = frame.f_back, depth + 1
    warnings.warn(message, category, stacklevel=depth)


def bad_argument(name: str, came: object, expected: object, *, of: str | None = None) -> ArgumentError:
    """The one wording of a bad argument. `of` is the op or function that received it."""
    message = f"argument '{name}': got {came}, expected {expected}"
    return ArgumentError(f"{of}: {message}" if of else message)


def kind_of(value: object) -> str:
    """A short description of a value of the wrong kind."""
    if value is None:
        return "None"
    if isinstance(value, (bool, int, float, str)):
        return f"{type(value).__name__} {value!r:.60}"
    return f"a {type(value).__name__}"


def as_list(given: object) -> list[Any]:
    """For an argument that is one item or several. A string is one."""
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def place_of(error: BaseException | None, form: str = " (at {file}:{line})") -> str:
    """Where other people's code failed, for an error whose traceback is not shown."""
    frames = traceback.walk_tb(error.__traceback__ if error else None)
    theirs = [each for each in frames if str(each[0].f_globals.get("__name__")).partition(".")[0] not in _MACHINERY]
    return "".join(form.format(file=at.f_code.co_filename, line=n, name=at.f_code.co_name) for at, n in theirs[-1:])


def summary_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers close matches; empty if there are none."""
    matches = get_close_matches(name, sorted(known), n=3)
    return f" Did you mean {' or '.join(map(repr, matches))}?" if matches else ""
