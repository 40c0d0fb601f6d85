"""The shapes of results, for calls that stay as they are. With a rule here, one program serves all sizes.

A rule takes the call's arguments, with nodes for its tensors. It need not check them: torch does, in each call.
"""

from collections.abc import Callable, Sequence
from typing import Any

from .graph import Node
from .sizes import Size, exceeds_one, hint, identical, is_unknown
from .views import dimension

Shape = Sequence[Any] | None


def broadcast(*shapes: Sequence[Any]) -> tuple[Any, ...]:
    result: list[Any] = [1] * max(map(len, shapes))
    for shape in shapes:
        for index, size in enumerate(shape, len(result) - len(shape)):
            result[index] = _broadcast(result[index], size)
    return tuple(result)


def _broadcast(left: Any, right: Any) -> Any:
    for one, other in ((left, right), (right, left)):
        # Torch itself refuses the call if an unknown size turns out not to fit.
        if identical(one, other) or identical(one, 1) or (is_unknown(one) and exceeds_one(other)):
            return other
    if left == right:
        return right if type(left) is Size and type(right) is not Size else left
    if left != 1 and right != 1:
        raise RuntimeError("two shapes do not broadcast")
    return right if left == 1 else left


def _sizes(given: tuple[Any, ...]) -> Sequence[Any]:
    return given[0] if given and type(given[0]) in (tuple, list) else given


def _first(input: Node, /, *args: Any, **kwargs: Any) -> Shape:
    return input.shape


def _given(*sizes: Any, size: Any = None, **options: Any) -> Shape:
    return _sizes(sizes) if size is None else size


def _range(*bounds: Any, **options: Any) -> Shape:
    if len(bounds) not in (1, 2) or "step" in options or any(type(each) not in (int, Size) for each in bounds):
        return None
    return None if "end" in options else (bounds[-1] - bounds[0] if len(bounds) == 2 else bounds[0],)


def _each(value: Any, count: int) -> Sequence[Any]:
    """An option of a convolution, for each of its dimensions."""
    return list(value) * (count // len(value)) if type(value) in (tuple, list) else [value] * count


def _convolved(
    input: Node, weight: Node, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: Any = 1
) -> Shape:
    count = weight.ndim - 2
    sizes = input.shape[-count:]
    if padding != "same":
        options = (_each(each, count) for each in (stride, 0 if padding == "valid" else padding, dilation))
        sizes = tuple(
            (size + 2 * pad - gap * (width - 1) - 1) // step + 1
            for size, width, step, pad, gap in zip(sizes, weight.shape[2:], *options, strict=True)
        )
    return *input.shape[: -count - 1], weight.shape[0], *sizes


def _padded(input: Node, pad: Sequence[Any], mode: Any = None, value: Any = None) -> Shape:
    added = [before + after for before, after in zip(pad[::2], pad[1::2], strict=True)]
    return [
        size + more for size, more in zip(input.shape, [*added, *[0] * input.ndim][input.ndim - 1 :: -1], strict=True)
    ]


def _repeated(input: Node, *times: Any) -> Shape:
    counts = _sizes(times)
    return [each * size for each, size in zip(counts, [1] * (len(counts) - input.ndim) + [*input.shape], strict=True)]


def _selected(input: Node, dim: Any, index: Node) -> Shape:
    dim = dimension(dim, input.ndim)
    return *input.shape[:dim], *(index.shape or (1,)), *input.shape[dim + 1 :]


def _extreme(input: Node, other: Any) -> Shape:
    return broadcast(input.shape, other.shape) if type(other) is Node else None


def _summed(equation: str, *operands: Any) -> Shape:
    terms, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow or "." in equation:
        return None
    sizes: dict[str, Any] = {}
    for term, operand in zip(terms.split(","), _sizes(operands), strict=True):
        for letter, size in zip(term, operand.shape, strict=True):
            sizes[letter] = _broadcast(sizes.get(letter, 1), size)
    return [sizes[letter] for letter in result]


_RULES: dict[str, Callable[..., Shape]] = {
    **dict.fromkeys(("zeros", "ones", "empty", "rand", "randn"), _given),
    **dict.fromkeys(("new_zeros", "new_ones", "new_empty"), lambda input, *sizes, **options: _given(*sizes, **options)),
    "full": lambda size, *args, **options: size,
    "new_full": lambda input, size, *args, **options: size,
    "arange": _range,
    **{f"{name}_like": _first for name in ("zeros", "ones", "empty", "full", "rand", "randn")},
    **dict.fromkeys(("batch_norm", "group_norm", "log_softmax", "cumsum", "flip", "roll", "isinf", "isnan"), _first),
    **dict.fromkeys(("hardtanh", "hardswish", "hardsigmoid", "to", "clone"), _first),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), _convolved),
    **dict.fromkeys(("min", "max"), _extreme),
    "embedding": lambda weight, indices, *args, **options: (*indices.shape, weight.shape[1]),
    "gather": lambda input, dim, index, **options: index.shape,
    "index_select": _selected,
    "pad": _padded,
    "repeat": _repeated,
    "einsum": _summed,
}


def shape_by_rule(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], seen: Sequence[int]) -> Shape:
    """None without a rule for this spelling. `seen` is the shape that torch gave in this call."""
    try:
        shape = _RULES[name](*args, **kwargs)
    except (KeyError, TypeError, AttributeError, ValueError):
        return None
    is_sound = shape is not None and all(type(each) in (int, Size) for each in shape)
    return shape if is_sound and tuple(map(hint, shape or ())) == tuple(seen) else None
