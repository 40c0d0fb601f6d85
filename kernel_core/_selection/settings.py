"""`use` and `configure`: users' settings, checked and made into layers."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal, Self, TypeVar, cast

from .. import _cache
from .._errors import BackendError, as_list, bad_argument, kind_of
from .._files import checked_path
from .._plugins.records import SCOPE, Kernel, canonical
from .._plugins.registration import Registered, register_kernels
from .._profiles.reading import read_profile
from .._torch import within_autograd
from ..stored import stored
from . import scope
from .binding import bound
from .leases import leased
from .policy import Layer, Rules
from .process import amend, find_op, unknown_name
from .recomputation import end_block, rejoin

Names = str | Iterable[str] | Mapping[str, str | Iterable[str]]
Kernels = Kernel | Iterable[Kernel]
ProfilePath = str | os.PathLike[str] | Literal[False]
_F = TypeVar("_F", bound=Callable[..., Any])
_UNCHANGED: Any = object()


class Use:
    """Settings for a `with` block or a decorated function. One object may be entered again, and by many threads."""

    def __init__(self, layer: Layer) -> None:
        self._layer = layer

    def __enter__(self) -> Self:
        if within_autograd():
            rejoin(for_block=True)
        scope.enter(self._layer)
        return self

    def __exit__(self, *error: object) -> None:
        scope.leave(self._layer)
        end_block()

    def __call__(self, fn: _F) -> _F:
        if isinstance(fn, (staticmethod, classmethod)):
            return cast(_F, type(fn)(bound(fn.__func__, self._layer)))
        if isinstance(fn, type) or not callable(fn):
            came = f"the class {fn.__name__}" if isinstance(fn, type) else kind_of(fn)
            raise bad_argument("fn", came, "a function or a method to decorate", of="use")
        return bound(fn, self._layer)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (
            [kernel for _, kernel in self._layer.kernels],
            replace(self._layer, kernels=(), registered=()),
        )


@stored
def _restored(kernels: list[Kernel], rest: Layer) -> Use:
    """Ops belong to their process, so a copy's kernels are registered again."""
    layer = layer_of("use", kernels=kernels)
    return Use(replace(rest, kernels=layer.kernels, registered=layer.registered))


def use(
    *,
    kernels: Kernels | None = None,
    prefer: Names | None = None,
    disable: Names | None = None,
    only: Names | None = None,
    strict: bool | None = None,
    profile: ProfilePath | None = None,
) -> Use:
    """Steer the calls in a block or a function. Tasks started there inherit the settings; threads do not.

    `kernels` rank first. `prefer` ranks backends ahead of the others, `disable` removes some, and `only` removes all
    others; each takes names or kernel ids, or a dict from op to them. `strict` makes a fallback an error.
    `profile` is the path of a file from `tune` or a trace's `save`, which is read now; False applies none.
    """
    names = dict(prefer=prefer, disable=disable, only=only)
    return Use(layer_of("use", kernels=kernels, strict=strict, profile=profile, **names))


def configure(
    *,
    kernels: Kernels | None = _UNCHANGED,
    prefer: Names | None = _UNCHANGED,
    disable: Names | None = _UNCHANGED,
    only: Names | None = _UNCHANGED,
    strict: bool | None = _UNCHANGED,
    profile: ProfilePath | None = _UNCHANGED,
) -> None:
    """The settings of `use`, for the whole process and every thread.

    An argument that is left out keeps its value, and None restores the environment's. `configure()` restores all.
    """
    given = dict(kernels=kernels, prefer=prefer, disable=disable, only=only, strict=strict, profile=profile)
    given = {name: value for name, value in given.items() if value is not _UNCHANGED}
    layer = layer_of("configure", **given)
    scope.steered.add(True)
    amend({name: getattr(layer, name) for name in [*given, *(["registered"] if "kernels" in given else [])]})


def layer_of(of: str, *, kernels: Any = None, strict: Any = None, profile: Any = None, **names: Any) -> Layer:
    if not isinstance(strict, bool | None):
        raise bad_argument("strict", kind_of(strict), "True, False or None", of=of)
    listed = [] if kernels is None else as_list(kernels)
    for kernel in listed:
        if not isinstance(kernel, Kernel):
            argument = "kernel_registry" if of in ("load_method", "kernelize") else "kernels"
            came = kind_of(kernels if isinstance(kernels, Mapping) else kernel)
            raise bad_argument(argument, came, "a list of Kernel(op, fn) records", of=of)
    paired = tuple((find_op(kernel.op), kernel) for kernel in listed)
    registered: tuple[Registered, ...] = ()
    for op in dict(paired):
        owners = [kernel for kernel in listed if kernel.op == op.name]
        fitted = register_kernels(op, SCOPE, owners)
        # The process's kernels are held outright, since another thread may replace them in the middle of a call.
        registered += fitted if of == "configure" else tuple(map(leased, fitted, owners))
    rules = {setting: _rules(value, setting, of) for setting, value in names.items()}
    if profile is not None and profile is not False:
        profile = read_profile(checked_path(profile, "profile", of), of)
    trains = any(kernel.gradient or kernel.differentiable for kernel in listed)
    if trains or strict or profile or rules.get("disable") or rules.get("only"):
        _cache.training.steer()
    return Layer(kernels=paired, registered=registered, strict=strict, profile=profile, **rules)


def _rules(given: object, setting: str, of: str) -> Rules | None:
    if given is None:
        return None
    if not isinstance(given, Mapping):
        return ((None, _names(given, setting, of)),)
    return tuple((canonical(find_op(op).name), _names(names, setting, of)) for op, names in given.items())


def _names(given: object, setting: str, of: str) -> tuple[str, ...]:
    names = as_list(given)
    for name in names:
        if not isinstance(name, str):
            raise bad_argument(setting, kind_of(name), "backends' names, or a dict from op to names", of=of)
        if problem := unknown_name(canonical(name)):
            raise BackendError(f"{of}({setting}=...): {problem}")
    return tuple(canonical(str(name)) for name in names)
