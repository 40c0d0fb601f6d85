"""Metadata records: all that selection and plugin hooks ever see of tensors and devices."""

import json
from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY, dataclass, fields, is_dataclass
from math import prod
from typing import Any

import torch

from ._errors import as_list, bad_argument, kind_of
from .stored import public

# Torch aligns CPU allocations to 64 bytes. Telling larger alignments apart would make equal calls miss the cache.
MAX_ALIGNMENT = 64


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def as_json(value: object) -> Any:
    """Records, tuples, dtypes and devices as JSON's types."""

    def plain(other: Any) -> object:
        if is_dataclass(other):
            return {each.name: getattr(other, each.name) for each in fields(other)}
        return sorted(other) if isinstance(other, frozenset) else str(other).removeprefix("torch.")

    return json.loads(json.dumps(value, default=plain))


def alignment_of(pointer: int) -> int:
    pointer |= MAX_ALIGNMENT
    return pointer & -pointer


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape)))


def _sizes(name: str, values: object, of: str = "TensorSpec") -> tuple[int, ...]:
    if not isinstance(values, Sequence) or not all(isinstance(value, int) and value >= 0 for value in values):
        raise bad_argument(name, repr(values), "a sequence of non-negative integers", of=of)
    return tuple(values)


def require(record: object, name: str, holds: bool, expected: str) -> None:
    if not holds:
        raise bad_argument(name, f"{getattr(record, name)!r:.80}", expected, of=type(record).__name__)


def check_format(bits: object, group_size: object, of: str) -> None:
    if type(bits) is not int or bits not in (4, 8):
        raise bad_argument("bits", kind_of(bits), "8 or 4", of=of)
    if type(group_size) is not int or not 0 < group_size <= 1 << 16 or group_size % 8:
        raise bad_argument("group_size", kind_of(group_size), "a multiple of 8, from 8 to 65536", of=of)


def feature_names(given: object, of: str) -> tuple[str, ...]:
    names = as_list(given)
    if not all(isinstance(name, str) for name in names):
        raise bad_argument("features", f"{given!r:.80}", "names of features", of=of)
    return tuple([name.lower() for name in names])


def is_capability(given: object) -> bool:
    return isinstance(given, tuple) and len(given) == 2 and all(type(number) is int for number in given)


def parsed_device(given: Any) -> torch.device | None:
    try:
        return torch.device(given)
    except (RuntimeError, TypeError):
        return None


def is_device_type(given: object) -> bool:
    return isinstance(given, str) and getattr(parsed_device(given), "type", None) == given


def checked_device(given: Any, of: str, name: str = "device") -> torch.device:
    if (device := parsed_device(given)) is None:
        raise bad_argument(name, kind_of(given), "a torch device such as 'cpu' or 'cuda:0'", of=of)
    return device


@public
@dataclass(frozen=True, init=False)
class TensorSpec:
    """A tensor without its data. `strides` are in elements; `alignment` is the data pointer's, in bytes, up to 64."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    alignment: int
    requires_grad: bool
    pinned: bool = False  # for `explain`: a pinned host tensor joins a call on a GPU
    frozen: bool = False

    def __init__(
        self,
        shape: Sequence[int],
        strides: Sequence[int] | None = None,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
        alignment: int = MAX_ALIGNMENT,
        requires_grad: bool = False,
        *,
        pinned: bool = False,
        frozen: bool = False,
    ) -> None:
        shape = _sizes("shape", shape)
        strides = contiguous_strides(shape) if strides is None else _sizes("strides", strides)
        if len(strides) != len(shape):
            raise bad_argument("strides", strides, f"one for each dimension of {shape}", of="TensorSpec")
        if not isinstance(dtype, torch.dtype):
            raise bad_argument("dtype", kind_of(dtype), "a torch.dtype", of="TensorSpec")
        if not isinstance(alignment, int) or alignment < 1:
            raise bad_argument("alignment", kind_of(alignment), "a positive number of bytes", of="TensorSpec")
        device, alignment = checked_device(device, "TensorSpec"), alignment_of(alignment)
        self.__dict__.update(shape=shape, strides=strides, dtype=dtype, device=device)
        self.__dict__.update(alignment=alignment, requires_grad=requires_grad, pinned=pinned, frozen=frozen)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return prod(self.shape)

    def is_contiguous(self) -> bool:
        """As torch's: the stride of a dimension of size 1 does not matter, nor any stride of an empty tensor."""
        expected = 1
        for size, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if size != 1 and stride != expected:
                return 0 in self.shape
            expected *= size
        return True

    def __str__(self) -> str:
        text = f"{dtype_name(self.dtype)}{list(self.shape)}"
        if not self.is_contiguous():
            text += f" strides {list(self.strides)}"
        return text + " requires_grad" * self.requires_grad + " frozen" * self.frozen


def spec_of(tensor: torch.Tensor, pointer: int = 0) -> TensorSpec:
    layout = dict(shape=tuple(tensor.shape), strides=tensor.stride(), alignment=alignment_of(pointer))
    return spec_with(None, dtype=tensor.dtype, device=tensor.device, requires_grad=tensor.requires_grad, **layout)


def spec_with(spec: TensorSpec | None, **changes: Any) -> TensorSpec:
    """Skips the constructor's checks: a cache miss pays for this once per tensor, and sizes may be symbolic."""
    new = object.__new__(TensorSpec)
    vars(new).update(vars(spec) if spec else (), **changes)
    return new


def converted(spec: TensorSpec, dtype: torch.dtype, device: torch.device) -> TensorSpec:
    """The spec of a contiguous copy in another dtype or on another device."""
    strides = contiguous_strides(spec.shape)
    return spec_with(spec, strides=strides, alignment=MAX_ALIGNMENT, dtype=dtype, device=device, pinned=False)


@public
@dataclass(frozen=True)
class QuantizedSpec:
    """A `QuantizedWeight` without its data. `shape` is (outputs, inputs), before padding."""

    shape: tuple[int, int]
    bits: int = 8
    group_size: int = 32
    device: torch.device = torch.device("cpu")  # noqa: RUF009 - immutable
    frozen: bool = False

    def __post_init__(self) -> None:
        of = "QuantizedSpec"
        self.__dict__.update(shape=_sizes("shape", self.shape, of), device=checked_device(self.device, of))
        require(self, "shape", len(self.shape) == 2, "(outputs, inputs)")
        check_format(self.bits, self.group_size, of)

    def __str__(self) -> str:
        return f"int{self.bits}{list(self.shape)} in groups of {self.group_size}" + " frozen" * self.frozen


@public
@dataclass(frozen=True)
class Device:
    """The hardware that a call runs on. `capability` is (major, minor); `features` are lower-case names."""

    type: str
    index: int | None = None
    _: KW_ONLY
    vendor: str | None = None
    arch: str | None = None
    capability: tuple[int, int] | None = None
    features: Collection[str] = frozenset()

    def __post_init__(self) -> None:
        capability = tuple(self.capability) if isinstance(self.capability, Sequence) else self.capability
        self.__dict__.update(features=frozenset(feature_names(self.features, "Device")), capability=capability)
        require(self, "type", checked_device(self.type, "Device", "type").type == self.type, "a type without an index")
        require(self, "index", isinstance(self.index, int | None), "an integer, or None")
        require(self, "capability", capability is None or is_capability(capability), "(major, minor), or None")
        for name in ("vendor", "arch"):
            require(self, name, isinstance(getattr(self, name), str | None), "a string, or None")

    def __str__(self) -> str:
        name = self.type if self.index is None else f"{self.type}:{self.index}"
        details = " ".join(filter(None, (self.vendor, self.arch)))
        return f"{name} ({details})" if details else name
