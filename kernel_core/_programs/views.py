"""Views. Torch's many come down to five, and any chain of those to one layout, by which two chains are compared."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

from .._torch import METHODS
from .graph import Graph, Node, Refusal, roots
from .sizes import Size, identical


class Layout(NamedTuple):
    """Where a node's elements stand among those of `base`, counted as if that were contiguous."""

    base: Node
    strides: tuple[Any, ...]
    offset: Any


def contiguous_strides(shape: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(prod(shape[index + 1 :]) for index in range(len(shape)))


def layout_of(node: Node) -> Layout:
    """A reshape that would have to copy is a base itself."""
    if node.kind == "view":
        source, *options = node.args
        base, strides, offset = layout_of(source)
        if node.name == "permute":
            return Layout(base, tuple(strides[each] for each in options[0]), offset)
        if node.name == "narrow":
            dim, start, step = options
            return Layout(
                base, (*strides[:dim], strides[dim] * step, *strides[dim + 1 :]), offset + start * strides[dim]
            )
        if node.name == "expand":
            kept = (0 if identical(size, 1) else each for size, each in zip(source.shape, strides, strict=True))
            return Layout(base, (*[0] * (node.ndim - source.ndim), *kept), offset)
        if (reshaped := _reshaped(source.shape, strides, node.shape)) is not None:
            return Layout(base, reshaped, offset)
    return Layout(node, contiguous_strides(node.shape), 0)


def _reshaped(old: Sequence[Any], strides: Sequence[Any], new: Sequence[Any]) -> tuple[Any, ...] | None:
    runs: list[list[Any]] = []  # from the last dimension on: [elements, stride]
    for size, stride in zip(reversed(old), reversed(strides), strict=True):
        if runs and identical(stride, runs[-1][0] * runs[-1][1]):
            runs[-1][0] *= size
        elif not identical(size, 1):
            runs.append([size, stride])
    result, taken = [], 1
    for size in reversed(new):
        result.append(taken * runs[0][1] if runs else 1)
        taken = taken * size
        if runs and identical(taken, runs[0][0]):
            runs, taken = runs[1:], 1
    return None if runs or not identical(taken, 1) else tuple(reversed(result))


def is_whole(node: Node, layout: Layout) -> bool:
    """Whether its elements follow each other without gaps."""
    wanted = zip(node.shape, layout.strides, contiguous_strides(node.shape), strict=True)
    return all(identical(size, 1) or identical(stride, dense) for size, stride, dense in wanted)


def as_call(graph: Graph, node: Node) -> tuple[Any, tuple[Any, ...]]:
    """The method of torch's that makes a view, and its arguments."""
    source, *options = node.args
    if node.name == "narrow":
        dim, start, step = options
        if step == 1:
            return METHODS.narrow, (source, dim, start, node.shape[dim])
        return METHODS.__getitem__, (source, (*[slice(None)] * dim, slice(start, start + step * node.shape[dim], step)))
    if node.name in ("permute", "contiguous"):
        return getattr(METHODS, node.name), node.args
    # An op's result may lie otherwise than torch's did, so `view` is kept only where a write depends on it.
    is_free = node.name == "view" and graph.written.isdisjoint(roots(node))
    return getattr(METHODS, "reshape" if is_free else node.name), (source, node.shape)


def _view(graph: Graph, name: str, source: Node, shape: Sequence[Any], *options: Any) -> Node:
    source.is_shared = True
    return graph.add("view", name, None, (source, *options), {}, shape, source.dtype)


def _itself(source: Node) -> Node:
    source.is_shared = True
    return source


def alias(graph: Graph, source: Node) -> Node:
    return _view(graph, "view", source, source.shape)


def _alike(left: Sequence[Any], right: Sequence[Any]) -> bool:
    return len(left) == len(right) and all(map(identical, left, right))


def dimension(dim: Any, rank: int) -> int:
    if not -max(rank, 1) <= (dim := int(dim)) < max(rank, 1):
        raise IndexError(f"dimension {dim} is out of range")
    return int(dim % max(rank, 1))


def _sizes(given: tuple[Any, ...]) -> list[Any]:
    sizes = list(given[0] if len(given) == 1 and type(given[0]) in (tuple, list) else given)
    if any(type(each) not in (int, Size) for each in sizes):
        raise Refusal("takes a size from a tensor, or views one as another dtype")
    return sizes


def reshape(graph: Graph, input: Node, *sizes: Any, shape: Any = None, name: str = "reshape") -> Node:
    shape, count = _sizes(sizes if shape is None else (shape,)), prod(input.shape)
    for index, size in enumerate(shape):
        if size == -1:
            shape[index] = count // prod(shape[:index] + shape[index + 1 :])
    if prod(shape) != count or any(each < 0 for each in shape):
        raise RuntimeError("a shape is invalid for its input")
    return _itself(input) if _alike(shape, input.shape) else _view(graph, name, input, shape)


def permute(graph: Graph, input: Node, *order: Any, dims: Any = None) -> Node:
    dims = [dimension(each, input.ndim) for each in _sizes(order if dims is None else (dims,))]
    if sorted(dims) != list(range(input.ndim)):
        raise RuntimeError("a permutation is invalid for its input")
    if dims == sorted(dims):
        return _itself(input)
    return _view(graph, "permute", input, [input.shape[each] for each in dims], tuple(dims))


def narrow(graph: Graph, input: Node, dim: Any, start: Any, length: Any, step: int = 1) -> Node:
    dim = dimension(dim, input.ndim)
    start = start + input.shape[dim] if start < 0 else start
    if start < 0 or length < 0 or (step == 1 and start + length > input.shape[dim]):
        raise RuntimeError("a range is beyond its dimension")
    if identical(length, input.shape[dim]):
        return _itself(input)
    return _view(graph, "narrow", input, _with(input.shape, dim, length), dim, start, step)


def expand(graph: Graph, input: Node, *sizes: Any, size: Any = None) -> Node:
    shape = _sizes(sizes if size is None else (size,))
    for index, own in enumerate(input.shape, len(shape) - input.ndim):
        if index < 0 or not (shape[index] == -1 or own == 1 or own == shape[index]):
            raise RuntimeError("a shape is invalid for its input")
        shape[index] = own if shape[index] == -1 or own != 1 else shape[index]
    return _itself(input) if _alike(shape, input.shape) else _view(graph, "expand", input, shape)


def contiguous(graph: Graph, input: Node) -> Node:
    return _view(graph, "contiguous", input, input.shape)


def _with(shape: Sequence[Any], dim: int, *sizes: Any) -> tuple[Any, ...]:
    return *shape[:dim], *sizes, *shape[dim + 1 :]


def transpose(graph: Graph, input: Node, dim0: Any, dim1: Any) -> Node:
    order, first, second = list(range(input.ndim)), dimension(dim0, input.ndim), dimension(dim1, input.ndim)
    order[first], order[second] = second, first
    return permute(graph, input, order)


def unsqueeze(graph: Graph, input: Node, dim: Any) -> Node:
    dim = dimension(dim, input.ndim + 1)
    return reshape(graph, input, (*input.shape[:dim], 1, *input.shape[dim:]))


def _squeeze(graph: Graph, input: Node, dim: Any = None) -> Node:
    dims = range(input.ndim) if dim is None else [dimension(each, input.ndim) for each in _sizes((dim,))]
    return reshape(graph, input, [size for index, size in enumerate(input.shape) if index not in dims or size != 1])


def _flatten(graph: Graph, input: Node, start_dim: Any = 0, end_dim: Any = -1) -> Node:
    shape, first, end = input.shape, dimension(start_dim, input.ndim), dimension(end_dim, input.ndim) + 1
    return reshape(graph, input, (*shape[:first], prod(shape[first:end]), *shape[end:]))


def _unflatten(graph: Graph, input: Node, dim: Any, sizes: Any) -> Node:
    return reshape(graph, input, _with(input.shape, dimension(dim, input.ndim), *sizes))


def _select(graph: Graph, input: Node, dim: Any, index: Any) -> Node:
    dim = dimension(dim, input.ndim)
    return reshape(graph, narrow(graph, input, dim, index, 1), _with(input.shape, dim))


def _split(graph: Graph, input: Node, split_size: Any, dim: Any = 0) -> tuple[Node, ...]:
    total = input.shape[dimension(dim, input.ndim)]
    if type(split_size) in (tuple, list):
        lengths = list(split_size)
    else:
        count = max(1, -(-int(total) // int(split_size)))
        lengths = [*[split_size] * (count - 1), total - split_size * (count - 1)]
    if sum(lengths) != total:
        raise RuntimeError("the sizes of a split do not add up")
    return tuple(narrow(graph, input, dim, sum(lengths[:index]), each) for index, each in enumerate(lengths))


def _chunk(graph: Graph, input: Node, chunks: Any, dim: Any = 0) -> tuple[Node, ...]:
    return _split(graph, input, -(-int(input.shape[dimension(dim, input.ndim)]) // int(chunks)), dim)


def _unbind(graph: Graph, input: Node, dim: Any = 0) -> tuple[Node, ...]:
    return tuple(_select(graph, input, dim, index) for index in range(input.shape[dimension(dim, input.ndim)]))


def _bound(given: Any, size: Any, default: Any) -> Any:
    if given is None:
        return default
    if given < 0:
        return 0 if given + size < 0 else given + size
    return size if given > size else given


def is_basic(index: Any) -> bool:
    """Whether indexing with it gives a view."""
    parts = index if type(index) is tuple else (index,)
    bounds = [
        each for part in parts for each in ((part.start, part.stop, part.step) if type(part) is slice else (part,))
    ]
    return all(each is None or each is ... or type(each) in (int, Size) for each in bounds)


def indexed(graph: Graph, input: Node, index: Any) -> Node:
    parts = list(index) if type(index) is tuple else [index]
    spare = input.ndim - sum(each is not None and each is not ... for each in parts)
    if spare < 0 or sum(each is ... for each in parts) > 1:
        raise IndexError("there are too many indices for a tensor")
    node, dim = _itself(input), 0
    for part in parts:
        if part is ...:
            dim += spare
        elif part is None:
            node, dim = unsqueeze(graph, node, dim), dim + 1
        elif type(part) is slice:
            size, step = node.shape[dim], 1 if part.step is None else int(part.step)
            if step < 1:
                raise ValueError("a step must be positive")
            start, stop = _bound(part.start, size, 0), _bound(part.stop, size, size)
            length = 0 if stop < start else (stop - start + step - 1) // step
            node, dim = narrow(graph, node, dim, start, length, step), dim + 1
        else:
            node = _select(graph, node, dim, part)
    return node


def _t(graph: Graph, input: Node) -> Node:
    if input.ndim > 2:
        raise Refusal("reverses more than two dimensions")
    return permute(graph, input, list(range(input.ndim))[::-1])


VIEWS: dict[str, Callable[..., Any]] = {
    "view": lambda graph, input, *sizes, size=None: reshape(graph, input, *sizes, shape=size, name="view"),
    "view_as": lambda graph, input, other: reshape(graph, input, other.shape, name="view"),
    "reshape": reshape,
    "reshape_as": lambda graph, input, other: reshape(graph, input, other.shape),
    "flatten": _flatten,
    "unflatten": _unflatten,
    "squeeze": _squeeze,
    "unsqueeze": unsqueeze,
    "permute": permute,
    "transpose": transpose,
    "t": _t,
    "T": _t,
    "mT": lambda graph, input: transpose(graph, input, -2, -1),
    "narrow": lambda graph, input, dim, start, length: narrow(graph, input, dim, start, length),
    "select": _select,
    "split": _split,
    "split_with_sizes": lambda graph, input, split_sizes, dim=0: _split(graph, input, split_sizes, dim),
    "chunk": _chunk,
    "unbind": _unbind,
    "expand": expand,
    "expand_as": lambda graph, input, other: expand(graph, input, other.shape),
    "contiguous": contiguous,
}
