"""The order of a tensor's memory. Ops give contiguous results, where torch's often follow their inputs' strides.

The values are the same. But the order decides whether a reshape copies, and so what a write reaches; which elements a
dropout takes; and whether the caller can `view` a result.
"""

from collections.abc import Callable
from itertools import pairwise

from torch import Tensor

from .._ops.op import Op
from .._torch import METHODS
from .graph import Graph, Node, nodes_in
from .sizes import identical

_ALWAYS_CONTIGUOUS = frozenset(
    {
        "linear",
        "matmul",
        "addmm",
        "softmax",
        "torch_layer_norm",
        "filled",
        "room",
        "after",
        "pack",
        "attention",
        "unpack",
    }
)


def _is_contiguous(graph: Graph, node: Node) -> bool:
    """Whatever the order of its inputs is."""
    if node.name == "item":
        return bool(node.args[0].kind == "op")
    if node.kind == "pure" and node.name in ("cat", "stack"):  # torch keeps channels last if all parts have them so
        return node.ndim not in (4, 5) or any(_has_rows(graph, each) for each in reversed(node.inputs()))
    return node.kind == "op" or (node.kind == "pure" and node.name in _ALWAYS_CONTIGUOUS)


def _has_rows(graph: Graph, node: Node) -> bool:
    """Whether its last dimension is sure to be the innermost."""

    def keeps_last(each: Node) -> bool:
        if each.name == "permute":
            return bool(each.args[1][-1] == each.ndim - 1)
        return each.name == "scaled_dot_product_attention" or _keeps_order(graph, each)

    return not identical(node.shape[-1], 1) and all(map(keeps_last, _sources(graph, [node], _is_settled)))


def _descends(tensor: Tensor) -> bool:
    strides = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1 and stride]
    return all(left >= right for left, right in pairwise(strides))


def _sources(graph: Graph, nodes: list[Node], is_end: Callable[[Node], bool]) -> set[Node]:
    """The nodes, and those that pass their order on to them."""
    found = set()
    while nodes:
        if (node := nodes.pop()) not in found:
            found.add(node)
            nodes += () if is_end(node) or _is_contiguous(graph, node) else node.inputs()
    return found


def _is_settled(node: Node) -> bool:
    """A reshape of heads that were transposed ends as `contiguous` does, whether or not torch had to copy."""
    joins_heads = node.kind == "view" and node.name in ("view", "reshape") and node.ndim == 3
    if joins_heads and (source := node.args[0]).name == "permute" and source.args[1] == (0, 2, 1, 3):
        return True
    return node.ndim < 2 or node.name == "contiguous"


def _keeps_order(graph: Graph, node: Node) -> bool:
    if _is_settled(node) or _is_contiguous(graph, node):
        return True
    if node.kind == "input" and node.value is not None:
        return not node.matrix and (graph.fact(METHODS.is_contiguous, node) or graph.fact(_descends, node))
    if node.name == "permute":
        order = [dim for dim in node.args[1] if not identical(node.args[0].shape[dim], 1)]
        return order == sorted(order)
    return node.kind != "kept" and node.name != "scaled_dot_product_attention"


def is_row_major(graph: Graph, node: Node) -> bool:
    """Whether torch is sure to lay it out in the order of its dimensions."""
    return all(_keeps_order(graph, each) for each in _sources(graph, [node], _is_settled))


def _touched(effect: Node) -> list[Node]:
    """What it writes to, or draws for."""
    if isinstance(effect.fn, Op):
        return nodes_in([effect.kwargs[name] for name in effect.fn.mutates])
    return [] if effect.name == "scaled_dot_product_attention" else effect.inputs()[:1]


def order_shows(graph: Graph) -> set[Node]:
    """The nodes whose order the code or its caller might notice."""
    # `contiguous` hides an order, but not from a write, since it may not copy.
    touched = [each for node in graph.nodes if node in graph.effects for each in _touched(node)]
    touched += nodes_in(graph.outputs) if graph.is_written_later else []
    return _sources(graph, nodes_in(graph.outputs), _is_settled) | _sources(graph, touched, lambda node: False)
