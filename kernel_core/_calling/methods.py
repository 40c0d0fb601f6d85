"""Methods that carry their own kernels."""

from collections.abc import Callable
from functools import WRAPPER_ASSIGNMENTS, partial
from typing import Any

import torch

from .._errors import ArgumentError, did_you_mean, kind_of
from .._plugins.records import Kernel
from .._selection.binding import bound
from .._selection.settings import Kernels, layer_of
from ..stored import public, stored


class _Loaded(partial[Any]):
    """A function would be shared by a deep copy of its owner, and go on calling the original's weights."""

    method: Callable[..., Any]
    kernels: list[Kernel]

    def __reduce__(self) -> tuple[Any, ...]:
        return _loaded, (self.method, self.kernels)


@stored
def _loaded(method: Callable[..., Any], kernel_registry: Kernels | None) -> Callable[..., Any]:
    layer = layer_of("load_method", kernels=kernel_registry)
    if not layer.kernels:
        return method
    loaded = _Loaded(bound(method, layer))
    loaded.method, loaded.kernels = method, [kernel for _, kernel in layer.kernels]
    for name in WRAPPER_ASSIGNMENTS:
        setattr(loaded, name, getattr(loaded.func, name))
    return loaded


@public
class Module:
    """Loads the methods of any object, each with a kernel registry of its own. The object is never changed."""

    def __init__(self, model: object) -> None:
        self.model = model

    def load_method(self, name: str, kernel_registry: Kernels | None = ()) -> Callable[..., Any]:
        """The method, with `kernel_registry` ranked ahead of every other kernel while it runs.

        A torch module's "forward" is the module itself, so that its hooks run.
        """
        model = self.model
        calls_itself = isinstance(model, torch.nn.Module) or (callable(model) and not hasattr(model, "forward"))
        method: Any = model if name == "forward" and calls_itself else getattr(model, str(name), None)
        if not callable(method):
            methods = [each for each in dir(type(model)) if not each.startswith("_")]
            found = "has no such attribute" if method is None else f"has {kind_of(method)} there"
            raise ArgumentError(
                f"load_method: argument 'name': got {name!r}, expected a method; {type(model).__name__} {found}."
                f"{did_you_mean(str(name), methods)}"
            )
        return _loaded(method, kernel_registry)

    def load_forward(self, kernel_registry: Kernels | None = ()) -> Callable[..., Any]:
        """`load_method("forward", kernel_registry)`."""
        return self.load_method("forward", kernel_registry)
