"""What takes the place of a method on one module. The module, its class and its weights stay as they are."""

import inspect
from collections.abc import Callable
from types import CodeType
from typing import Any, ClassVar

from torch import nn

from .._selection.settings import Use


class Mismatch(Exception):
    """Why a module is left alone."""


class Replacement:
    """An instance attribute that hides the class's method, and calls it for whatever it cannot do itself.

    Weights are looked up on each call, so a copy, a move or a load needs no bookkeeping.
    """

    attribute: ClassVar[str] = "forward"
    kind: ClassVar[str] = "model"
    # The scope that holds the model's kernel registry. Every replacement enters it, so it is in force in any thread,
    # in a call of one submodule, and in a checkpoint's recomputation.
    registry: Use | None = None
    _scoped: Callable[..., Any] | None = None

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._scoped is None:
            return self.run(*args, **kwargs)
        return self._scoped(*args, **kwargs)

    def own(self, /, *args: Any, **kwargs: Any) -> Any:
        """The module's own code."""
        return getattr(type(self.module), self.attribute)(self.module, *args, **kwargs)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.own(*args, **kwargs)

    def describe(self) -> str:
        return "its own code, with the kernel registry"

    def carry(self, registry: Use | None) -> None:
        self.registry, self._scoped = registry, None if registry is None else registry(self.run)

    # Transformers reads a method's signature to learn which arguments a model takes.
    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(getattr(type(self.module), self.attribute).__get__(self.module))

    @property
    def __code__(self) -> CodeType:
        """torch.export reads it."""
        code: CodeType = getattr(type(self.module), self.attribute).__code__
        return code

    @property
    def __name__(self) -> str:
        return self.attribute

    def __getstate__(self) -> dict[str, Any]:
        """Attributes with a leading underscore are derived from the others."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.carry(self.registry)


# Makes the replacement for any module like the one that was probed.
Recipe = Callable[[nn.Module], Replacement]


def replacements_on(module: nn.Module) -> list[Replacement]:
    return [value for value in vars(module).values() if isinstance(value, Replacement)]


def is_patched(module: nn.Module, attribute: str = "forward") -> bool:
    """Whether someone else has set the method on this instance."""
    return attribute in vars(module) and not isinstance(vars(module)[attribute], Replacement)
