"""What takes the place of a method on one module. The module, its class and its weights stay as they are."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType
from typing import Any, ClassVar, Self

from torch import nn

from .._selection.settings import Use
from .._torch import REPLICATE
from ..stored import stored

RECORD = "_kernel_core_record"


@stored
@dataclass(frozen=True)
class Record:
    """What `kernelize` leaves on the model that it was given. `left` holds (module's name, subject, reason)."""

    left: tuple[tuple[str, str, str], ...] = ()
    skipped: tuple[str, ...] = ()
    quantize: str | None = None
    registry: Use | None = None
    drop_padding: bool = False
    fused_loss: bool = False


class Mismatch(Exception):
    """Why a module is left alone."""


def _copy_of(function: FunctionType) -> FunctionType:
    """Dynamo keeps its compiled versions, and their limit, per code object."""
    return FunctionType(function.__code__.replace(), function.__globals__, function.__name__)


@lru_cache(maxsize=1024)
def _shared_copy_of(function: FunctionType, *kind: object) -> FunctionType:
    return _copy_of(function)


@stored
class Replacement:
    """What hides the class's method, and calls it for whatever it cannot do itself.

    Weights are looked up on each call, so a copy, a move or a load needs no bookkeeping.
    """

    attribute = "forward"
    reported: ClassVar[bool] = True
    kind: ClassVar[str] = "model"
    # The scope that holds the model's kernel registry. Every replacement enters it, so it is in force in any thread,
    # in a call of one submodule, and in a checkpoint's recomputation.
    registry: Use | None = None
    _scoped: Callable[..., Any] | None = None

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._attach()

    def _attach(self) -> None:
        """Makes what a pickle leaves out."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(self.module, *args, **kwargs)

    def call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if module is not self.module:
            own = getattr(type(module), self.attribute)
            return (own if self.registry is None else self.registry(own))(module, *args, **kwargs)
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

    def obstacle(self) -> str | None:
        """Why its last call did not do what it is there for."""
        return None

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
        self._attach()
        self.carry(self.registry)


@stored
class Installed(partial[Any]):
    """A replacement as its module holds it. Libraries that make shallow copies of modules give a `partial` the copy."""

    recorded_as = "inlined"  # what the recorder calls in its place

    def __new__(cls, replacement: Replacement) -> Self:
        module = replacement.module
        weight = vars(module).get("_parameters", {}).get("weight")  # pickle may not have filled the module yet
        # Dynamo guards on the identity of each part's `forward`, so only like leaves can share their compiled code.
        own: Any = type(replacement).call
        is_leaf = type(weight) is nn.Parameter
        call = _shared_copy_of(own, type(module).__qualname__, tuple(weight.shape)) if is_leaf else _copy_of(own)
        self = super().__new__(cls, MethodType(call, replacement), module)
        vars(self)["replacement"] = replacement
        if replacement.kind in ("model", "loss"):  # a whole model, whose shallow copies need its signature
            vars(self)["__wrapped__"] = MethodType(type(module).forward, module)
        return self

    def __getattr__(self, name: str) -> Any:
        if name not in ("__signature__", "__code__", "__name__", "inlined"):
            raise AttributeError(name)
        return getattr(self.replacement, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Installed, (self.replacement,)


def replacement_in(value: object) -> Replacement | None:
    """Older pickles hold the replacement itself."""
    return value.replacement if type(value) is Installed else value if isinstance(value, Replacement) else None


@stored
class Replicator(Replacement):
    """Gives nn.DataParallel replicas that run their own code: a replacement would run the original's weights."""

    attribute = REPLICATE
    reported = False

    def call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        replica = getattr(type(module), self.attribute)(module, *args, **kwargs)
        for name in [name for name, value in vars(replica).items() if replacement_in(value)]:
            del vars(replica)[name]
        return replica


@stored
class Method(Replacement):
    """`function(module, ...)` in the place of a method."""

    reported = False

    def __init__(self, module: nn.Module, attribute: str, function: Callable[..., Any]) -> None:
        super().__init__(module)
        self.attribute, self.function = attribute, function

    def call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(module, *args, **kwargs)


def override(module: nn.Module, attribute: str, function: Callable[..., Any]) -> None:
    if not is_patched(module, attribute):
        vars(module)[attribute] = Method(module, attribute, function)


def install(replacement: Replacement) -> None:
    for each in (replacement, Replicator(replacement.module)):
        vars(each.module)[each.attribute] = Installed(each) if each is replacement else each


# Makes the replacement for any module like the one that was looked at.
Recipe = Callable[[nn.Module], Replacement]


def replacements_on(module: nn.Module) -> list[Replacement]:
    return [each for each in map(replacement_in, vars(module).values()) if each and each.reported]


def is_patched(module: nn.Module, attribute: str = "forward") -> bool:
    """Whether someone else has set the method on this instance."""
    return attribute in vars(module) and not replacement_in(vars(module)[attribute])
