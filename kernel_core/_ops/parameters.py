"""An op's parameters, read from a function's annotations, and the check of one value against one of them."""

import inspect
import numbers
import sys
import typing
from collections.abc import Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Protocol, TypedDict, TypeVar, Unpack

import numpy as np
import torch

from .._errors import ArgumentError, bad_argument, kind_of
from .._frozen import FrozenWeight, values_of
from .._quantized import QuantizedWeight
from .._specs import QuantizedSpec, TensorSpec, dtype_name

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
REQUIRED: Any = inspect.Parameter.empty
RESERVED = ("backend", "device_type", "assume")


class Array(Protocol):
    """A torch tensor, a NumPy array, or anything else that speaks DLPack. In a declaration it means `Tensor`."""

    def __dlpack__(self) -> Any: ...


class Options(TypedDict, total=False):
    """What every op takes. A declaration that ends in `**_: Unpack[Options]` tells type checkers so."""

    backend: str | Sequence[str] | None
    device_type: str | None


A = TypeVar("A", bound=Array)  # a result has the kind of the first array
Floats = Annotated[Array | FrozenWeight, FLOATS]
FloatsOf = Annotated[A, FLOATS]

Kind = Literal["tensor", "quantized", "float", "int", "bool", "str", "dtype"]
_KINDS: dict[object, Kind] = {
    Array: "tensor",
    Array | FrozenWeight: "tensor",
    A: "tensor",
    torch.Tensor: "tensor",
    QuantizedWeight: "quantized",
    float: "float",
    int: "int",
    bool: "bool",
    str: "str",
    torch.dtype: "dtype",
}
_EXPECTED = {
    "tensor": "a tensor or an array",
    "quantized": "a QuantizedWeight, from kernel_core.quantize",
    "float": "a number",
    "int": "a 64-bit integer",
    "bool": "True or False",
    "str": "a string",
    "dtype": "a torch.dtype",
}


class Parameter(NamedTuple):
    name: str
    kind: Kind
    default: Any = REQUIRED
    keyword_only: bool = False
    nullable: bool = False
    many: bool = False  # a sequence of `kind`
    allowed: tuple[Any, ...] = ()  # a tensor's dtypes, or a plain value's choices; empty allows all
    or_quantized: bool = False  # a tensor parameter that also takes a QuantizedWeight

    @property
    def holds_tensors(self) -> bool:
        return self.kind in ("tensor", "quantized")

    @property
    def takes_quantized(self) -> bool:
        return self.kind == "quantized" or self.or_quantized

    def checked(self, value: Any) -> Any:
        """The value as kernels get it: `1` for a float becomes `1.0`, and a sequence a tuple."""
        if value is None and self.nullable:
            return None
        if not self.many:
            return self._checked_item(value)
        if not isinstance(value, (list, tuple)):
            raise bad_argument(self.name, kind_of(value), f"a list, each item {_EXPECTED[self.kind]}")
        return tuple([self._checked_item(item) for item in value])

    def _checked_item(self, value: Any) -> Any:
        if isinstance(value, FrozenWeight) and self.holds_tensors:
            self._checked_item(values_of(value))
            return value
        if self.kind == "tensor" and isinstance(value, (torch.Tensor, TensorSpec)):
            if self.allowed and value.dtype not in self.allowed:
                raise bad_argument(self.name, dtype_name(value.dtype), _one_of([dtype_name(d) for d in self.allowed]))
            return value
        if self.takes_quantized and isinstance(value, (QuantizedWeight, QuantizedSpec)):
            return value
        plain = _plain(self.kind, value)
        if plain is None:
            expected = _EXPECTED[self.kind] + f", or {_EXPECTED['quantized']}" * self.or_quantized
            raise bad_argument(self.name, kind_of(value), expected)
        if self.allowed and plain not in self.allowed:
            raise bad_argument(self.name, repr(plain), _one_of([repr(choice) for choice in self.allowed]))
        return plain


def _one_of(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} or {names[-1]}"


def _plain(kind: Kind, value: Any) -> Any:
    """The value as a built-in of that kind, or None if it is not one."""
    if isinstance(value, (bool, np.bool_, torch.SymBool)):
        return bool(value) if kind == "bool" else None
    if kind == "float":
        if isinstance(value, int) and abs(value) > sys.float_info.max:
            return None
        if isinstance(value, (float, int, numbers.Real)):
            return float(value)
        return value if isinstance(value, (torch.SymFloat, torch.SymInt)) else None
    if kind == "int":
        if isinstance(value, (int, numbers.Integral)):
            return int(value) if -(1 << 63) <= int(value) < 1 << 63 else None
        return value if isinstance(value, torch.SymInt) else None
    if kind == "str":
        return value if isinstance(value, str) else None
    return value if kind == "dtype" and isinstance(value, torch.dtype) else None


def is_tensor_hint(hint: object) -> bool:
    return hint is torch.Tensor or hint is A or hint in (Array, Array | FrozenWeight)


def parameters_of(signature: inspect.Signature, op: str) -> tuple[Parameter, ...]:
    return tuple(_parameter(each, op) for each in signature.parameters.values() if each.annotation != Unpack[Options])


def _parameter(declared: inspect.Parameter, op: str) -> Parameter:
    name, hint = declared.name, declared.annotation
    if name in RESERVED or declared.kind not in (declared.POSITIONAL_OR_KEYWORD, declared.KEYWORD_ONLY):
        raise ArgumentError(f"{op}: parameter '{declared}' must be a named one, and none of {', '.join(RESERVED)}")
    nullable, many, or_quantized = declared.default is None, False, False
    allowed: tuple[Any, ...] = ()
    if typing.get_origin(hint) in (typing.Union, UnionType):
        options = [option for option in typing.get_args(hint) if option not in (NoneType, FrozenWeight)]
        if len(options) == 2 and QuantizedWeight in options:
            or_quantized = True
            options.remove(QuantizedWeight)
        if len(options) == 1:
            nullable, hint = nullable or NoneType in typing.get_args(hint), options[0]
    if typing.get_origin(hint) in (list, tuple, Sequence):
        items = set(typing.get_args(hint)) - {...}
        if len(items) == 1 and items <= {torch.Tensor, int, float}:
            many, hint = True, items.pop()
    if typing.get_origin(hint) is Annotated:
        hint, note = typing.get_args(hint)[:2]
        allowed = note if isinstance(note, tuple) and all(isinstance(each, torch.dtype) for each in note) else ()
    if typing.get_origin(hint) is Literal:
        allowed = typing.get_args(hint)
        hint = type(allowed[0])
    if hint not in _KINDS or (or_quantized and (many or not is_tensor_hint(hint))):
        raise ArgumentError(
            f"{op}: parameter '{declared}' must be annotated as Tensor, QuantizedWeight, their union, float, int, "
            "bool, str, torch.dtype, a Literal, or a sequence of Tensor, int or float; any of them may be optional"
        )
    default = tuple(declared.default) if isinstance(declared.default, list) else declared.default
    keyword_only = declared.kind is declared.KEYWORD_ONLY
    return Parameter(name, _KINDS[hint], default, keyword_only, nullable, many, allowed, or_quantized)
