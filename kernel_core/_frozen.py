"""Frozen weights: values that nothing can write to, so that a kernel may pack them once.

Version counters miss writes through `.data` and NumPy, so safety comes from ownership. The private values reach only
kernels, bodies and compiled graphs, which pass them on as they are; so the values themselves count as frozen too.
"""

import threading
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from ._errors import bad_argument, kind_of
from ._quantized import QuantizedWeight, check_storage
from ._torch import plain_modes
from .stored import public

Values = Tensor | QuantizedWeight

# By the id of the private tensor, or of the private codes. A plain dict, so that the native key can read it.
owners: dict[int, "weakref.ref[FrozenWeight]"] = {}


@public
class FrozenWeight:
    """A private copy of a tensor or a `QuantizedWeight`, with the packs that kernels have made of it."""

    __slots__ = ("__weakref__", "_casts", "_lock", "_packs", "_values")

    def __init__(self, weight: Values) -> None:
        self._own(_copy_of(weight))

    @classmethod
    def _owning(cls, values: Values) -> Self:
        """For new values that nothing else holds."""
        self = cls.__new__(cls)
        self._own(values)
        return self

    def _own(self, values: Values) -> None:
        self._values, self._lock = values, threading.RLock()
        self._packs: weakref.WeakKeyDictionary[Callable[..., Any], Any] = weakref.WeakKeyDictionary()
        self._casts: dict[torch.dtype, FrozenWeight] = {}
        place = id(_marked(values))
        owners[place] = weakref.ref(self, lambda _, forget=owners.pop: forget(place, None))  # type: ignore[misc]

    @property
    def shape(self) -> tuple[int, ...]:
        return self._values.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> torch.dtype | None:
        """None for a quantized weight."""
        return self._values.dtype if isinstance(self._values, Tensor) else None

    @property
    def device(self) -> torch.device:
        return self._values.device

    def thaw(self) -> Values:
        """An ordinary copy of the values."""
        return _copy_of(self._values)

    def to(self, *args: Any, **kwargs: Any) -> "FrozenWeight":
        """As the `to` of the tensor or the quantized weight. A changed one is packed anew."""
        moved = self._values.to(*args, **kwargs)
        return self if _marked(moved) is _marked(self._values) else FrozenWeight(moved)

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenWeight, (self.thaw(),)

    def __fx_create_arg__(self, tracer: Any) -> Any:
        return tracer.create_arg(self.thaw())

    def __repr__(self) -> str:
        if isinstance(self._values, Tensor):
            return f"FrozenWeight({tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"
        return f"FrozenWeight({self._values})"


torch.serialization.add_safe_globals([FrozenWeight])


def freeze(weight: Values | FrozenWeight) -> FrozenWeight:
    """A copy of the weight that cannot change and has no gradient. Ops take it wherever they take the weight."""
    return weight if isinstance(weight, FrozenWeight) else FrozenWeight(weight)


def _copy_of(weight: object) -> Values:
    if isinstance(weight, QuantizedWeight):
        return replace(weight, codes=_copy_of_tensor(weight.codes), scales=_copy_of_tensor(weight.scales))
    if not isinstance(weight, Tensor):
        raise bad_argument("weight", kind_of(weight), "a tensor or a QuantizedWeight", of="freeze")
    return _copy_of_tensor(weight)


def _copy_of_tensor(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided or tensor.is_nested or torch.nn.parameter.is_lazy(tensor):
        raise bad_argument("weight", "a sparse, nested or uninitialized tensor", "a dense one", of="freeze")
    check_storage("freeze", weight=tensor)
    with plain_modes(gradients=False):
        copy = tensor.detach().clone(memory_format=torch.contiguous_format)
    if type(copy) is not Tensor:
        raise bad_argument("weight", kind_of(tensor), "an ordinary tensor, such as a local shard", of="freeze")
    return copy


def _marked(values: Values) -> Tensor:
    return values.codes if isinstance(values, QuantizedWeight) else values


def values_of(value: Any) -> Any:
    """A frozen weight's private values, which must not be written to or handed to a user. Anything else as it is."""
    return value._values if type(value) is FrozenWeight else value


def is_frozen(value: Values | FrozenWeight) -> bool:
    return isinstance(value, FrozenWeight) or id(_marked(value)) in owners


def owner_of(value: Values | FrozenWeight) -> FrozenWeight:
    """The frozen weight whose values these are, or else a new one."""
    if isinstance(value, FrozenWeight):
        return value
    reference = owners.get(id(_marked(value)))
    owner = reference and reference()
    own: Any = owner and owner._values
    if isinstance(value, QuantizedWeight) and isinstance(own, QuantizedWeight):  # compiled code rebuilds the record
        own = value if own.scales is value.scales and own.shape == value.shape else None
    return owner if owner and own is value else FrozenWeight(value)


def packed(value: Values | FrozenWeight, pack: Callable[[Any], Any]) -> Any:
    """`pack(values)`, made once, and kept for as long as both the weight and that function live."""
    owner = owner_of(value)
    try:
        return owner._packs[pack]
    except KeyError:
        pass
    with owner._lock, plain_modes(gradients=False):
        if pack not in owner._packs:
            owner._packs[pack] = pack(owner._values)
        return owner._packs[pack]


def cast(value: Tensor | FrozenWeight, dtype: torch.dtype) -> FrozenWeight:
    """For autocast, which would otherwise make a new weight, and so a new pack, on each call."""
    owner = owner_of(value)
    if dtype not in owner._casts:
        with plain_modes(gradients=False):
            owner._casts.setdefault(dtype, FrozenWeight._owning(owner._values.to(dtype)))  # type: ignore[arg-type]
    return owner._casts[dtype]
