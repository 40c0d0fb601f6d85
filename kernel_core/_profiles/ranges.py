"""A call as a profile knows it: its kind, which must match, and its sizes, which fall into ranges.

The texts made here are part of the file format.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from .._ops.op import Op
from .._ops.parameters import REQUIRED
from .._plugins.call import Call
from .._specs import QuantizedSpec, TensorSpec, dtype_name
from ..stored import stored

Sizes = tuple[int, ...]
ENDLESS = 1 << 63  # the end of an open range; no size or integer argument reaches it

_SIZED = re.compile(r"([a-z][\w/]*)\[([^]]*)\]\s*(.*)", re.DOTALL)
_RANGE = re.compile(r"(-?[0-9]{1,19})(?:\s*(\.\.)\s*(-?[0-9]{1,19})?)?")
_dtype_name = cache(dtype_name)


@stored
class Kind(NamedTuple):
    """Each argument is (name, what it is, how many sizes it has or -1, its layout), in the order of the names."""

    op: str
    needs_grad: bool
    arguments: tuple[tuple[str, str, int, str], ...]


@stored
class Box(NamedTuple):
    """An inclusive range for each of a kind's sizes."""

    low: Sizes
    high: Sizes

    def meets(self, other: "Box") -> bool:
        return all(a <= d and c <= b for a, b, c, d in zip(*self, *other, strict=True))


def box_around(sizes: Sizes) -> Box:
    """Ranges end at powers of two, as tiles do: 1, 2, 3..4, 5..8. Zero and negative numbers stand alone."""
    high = tuple([size if size < 3 else 1 << (size - 1).bit_length() for size in sizes])
    return Box(tuple([size if size < 3 else size // 2 + 1 for size in high]), high)


@cache
def _defaults(op: Op) -> list[tuple[str, Any]]:
    return sorted((parameter.name, parameter.default) for parameter in op.parameters)


def _given(op: Op, call: Call) -> list[tuple[str, Any]]:
    """Arguments at their defaults are left out, so that a profile outlives an op's gaining a parameter."""
    given, arguments, listed = [], call.arguments, False
    for name, default in _defaults(op):
        value = arguments[name]
        if value is not default and (default is None or default is REQUIRED or value != default):
            if type(value) is tuple and value:
                given += [(f"{name}.{index}", item) for index, item in enumerate(value)]
                listed = True
            else:
                given.append((name, value))
    return sorted(given, key=lambda each: each[0]) if listed else given


def classify(op: Op, call: Call) -> tuple[Kind, Sizes]:
    arguments = []
    sizes: Sizes = ()
    for name, value in _given(op, call):
        if type(value) is TensorSpec:
            # Only the last stride counts: a view of a KV cache turns contiguous when the cache fills.
            shape = value.shape
            strided = shape and shape[-1] > 1 and value.strides[-1] != 1
            arguments.append(
                (name, _dtype_name(value.dtype), len(shape), "frozen" if value.frozen else "strided" if strided else "")
            )
            sizes += shape
        elif type(value) is QuantizedSpec:
            arguments.append((name, f"int{value.bits}/{value.group_size}", 2, "frozen" * value.frozen))
            sizes += value.shape
        elif type(value) is int:
            arguments.append((name, "int", 1, ""))
            sizes += (value,)
        else:  # a float may differ in every call, and its value does not change a kernel's speed
            arguments.append((name, "float" if type(value) is float else literal(value), -1, ""))
    return Kind(op.name, call.needs_grad, tuple(arguments)), sizes


def literal(value: object) -> str:
    return f"'{value}'" if isinstance(value, str) else str(value)


def exact_text(op: Op, call: Call) -> str:
    """One call, told apart from the others in its ranges."""

    def text(value: object) -> str:
        if isinstance(value, TensorSpec):
            strides = "" if value.is_contiguous() else f" strides {list(value.strides)}"
            return f"{list(value.shape)}{strides}"
        return str(list(value.shape)) if isinstance(value, QuantizedSpec) else literal(value)

    return ", ".join(f"{name}={text(value)}" for name, value in _given(op, call))


def as_texts(kind: Kind, box: Box) -> dict[str, str]:
    """Each argument as in `"x": "float32[1, 33..64, 513..]"`."""
    ranges = (
        str(low) if low == high else f"{low}..{high if high < ENDLESS else ''}" for low, high in zip(*box, strict=True)
    )
    return {
        name: what if count < 0 else f"{what}[{', '.join(next(ranges) for _ in range(count))}] {layout}".rstrip()
        for name, what, count, layout in kind.arguments
    }


def from_texts(op: str, needs_grad: bool, texts: Mapping[str, str]) -> tuple[Kind, Box]:
    """The inverse of `as_texts`; `ValueError` for a bad range."""
    arguments, ranges = [], []
    for name, text in sorted(texts.items()):
        text = text.strip()
        if sized := _SIZED.fullmatch(text):
            own = list(_ranges(name, sized[2].split(",") if sized[2].strip() else []))
            arguments.append((name, sized[1], len(own), sized[3]))
            ranges += own
        elif "[" in text and not text.startswith("'"):
            raise ValueError(f"argument {name!r:.40} is {text!r:.60}, expected a form like 'float32[1, 33..64]'")
        else:
            arguments.append((name, text, -1, ""))
    box = Box(tuple(low for low, _ in ranges), tuple(high for _, high in ranges))
    return Kind(op, needs_grad, tuple(arguments)), box


def _ranges(name: str, texts: Sequence[str]) -> Iterator[tuple[int, int]]:
    for text in map(str.strip, texts):
        if found := _RANGE.fullmatch(text):
            low = int(found[1])
            high = int(found[3] or ENDLESS) if found[2] else low
        if not found or high < low:
            raise ValueError(f"argument {name!r:.40} has the range {text!r:.40}, expected one like 5, 5..8 or 5..")
        yield low, high
