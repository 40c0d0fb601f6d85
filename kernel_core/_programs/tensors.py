"""Tensors as recorded code sees them: metadata, and calls that add to the program."""

from math import prod
from operator import attrgetter
from typing import Any

import torch

from .._frozen import is_frozen
from .._quantized import QuantizedWeight
from .._torch import ORDINARY_TYPES
from .graph import Graph, Node, Refusal, roots
from .reads import Reads, Ref, Tier
from .sizes import Symbol
from .views import dimension


class Shape(tuple[Any, ...]):
    """Stands for `torch.Size`, which holds only real integers."""

    def numel(self) -> Any:
        return prod(self)

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Shape(found) if type(index) is slice else found

    def __add__(self, other: Any) -> Any:
        return Shape((*self, *other)) if isinstance(other, tuple) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return Shape((*other, *self)) if isinstance(other, tuple) else NotImplemented

    def __repr__(self) -> str:
        return repr(torch.Size(map(int, self)))


requires_grad = attrgetter("requires_grad")


def learns(graph: Graph, node: Node) -> bool:
    """Without gradients it changes nothing in a program, so an input's is guarded only if the code asks."""
    source = next(roots(node))
    if graph.gradients or source.kind != "input" or source.matrix:
        return node.requires_grad
    return bool(graph.fact(requires_grad, source))


def is_tensor(value: Any) -> bool:
    return issubclass(type(value), (torch.Tensor, QuantizedWeight))


ATTRIBUTES: dict[str, Any] = {
    "shape": lambda node: Shape(node.shape) if type(node.shape) is tuple else node.shape,
    "ndim": lambda node: node.ndim,
    "dtype": lambda node: node.dtype,
    "device": lambda node: node.device,
    "itemsize": lambda node: node.dtype.itemsize,
    "layout": lambda node: torch.strided,
    **{
        f"is_{kind}": lambda node, kind=kind: node.device.type == kind for kind in ("cpu", "cuda", "xpu", "mps", "meta")
    },
    **dict.fromkeys(("is_nested", "is_sparse", "is_quantized"), lambda node: False),
}
QUESTIONS: dict[str, Any] = {
    "size": lambda node, dim=None: (
        ATTRIBUTES["shape"](node) if dim is None else node.shape[dimension(dim, node.ndim) if node.ndim else dim]
    ),
    "dim": lambda node: node.ndim,
    "ndimension": lambda node: node.ndim,
    "numel": lambda node: prod(node.shape),
    "nelement": lambda node: prod(node.shape),
    "element_size": lambda node: node.dtype.itemsize,
    "is_floating_point": lambda node: node.dtype.is_floating_point,
    "is_complex": lambda node: node.dtype.is_complex,
}


def input_node(graph: Graph, reads: Reads, value: Any, ref: Ref, *, symbolic: bool) -> Node:
    """A real tensor or quantized weight, whose metadata every call must repeat. Its type is guarded already."""
    node, name = Node("input", ref.text, value=value), ref.text
    if type(value) is QuantizedWeight:
        node.shape, node.device = value.shape, value.device
        node.kwargs = dict(bits=value.bits, group_size=value.group_size, frozen=is_frozen(value))
        reads.require(f"{name}.shape == {value.shape}", Tier.GIVEN)
        return node
    if type(value) not in ORDINARY_TYPES:
        return _packed(graph, reads, node)
    if value.layout != torch.strided or value.is_nested or value.is_meta:
        reads.require(
            f"{name}.layout is not {reads.constant(torch.strided).text} or {name}.is_nested or {name}.is_meta",
            Tier.GIVEN,
        )
        raise Refusal("gets a sparse, nested or meta tensor")
    node.dtype, node.device, node.kwargs = value.dtype, value.device, dict(frozen=is_frozen(value))
    place = f"{name}.is_cpu" if value.is_cpu else f"{name}.device == {reads.constant(value.device).text}"
    reads.require(f"{name}.dtype is {reads.constant(value.dtype).text} and {place}", Tier.GIVEN)
    node.requires_grad = graph.gradients and graph.fact(requires_grad, node)
    if not symbolic:
        node.shape = tuple(value.shape)
        reads.require(f"{name}.shape == {node.shape}", Tier.GIVEN)
        return node
    # Torch treats sizes of 0 and 1 in ways of their own, so those are constants.
    names = [f"{name}_{index}" for index in range(value.ndim)]
    sizes = list(zip(names, value.shape, strict=True))
    node.shape = tuple(size if size < 2 else graph.sizes.new(each, Symbol(size, 2)) for each, size in sizes)
    reads.lines[Tier.GIVEN][f"[{', '.join(names)}] = {name}.shape"] = None
    tests = [f"{each} == {size}" if size < 2 else f"{each} > 1" for each, size in sizes]
    reads.require(" and ".join(tests) or "True", Tier.GIVEN)
    return node


def _packed(graph: Graph, reads: Reads, node: Node) -> Node:
    """A subclass may offer `operand()`: the (outputs, inputs) that ops take for it, its dtype, whether it is that
    matrix's transpose, and how many stacked matrices share its outputs, or 0; or None."""
    offers = hasattr(type(node.value), "operand")
    operand = node.value.operand() if offers else None
    ref = reads.let(f"{node.name}.operand()", Tier.GIVEN) if offers else None
    if operand is None or ref is None:
        reads.require(f"{ref.text} is None" if ref else "True", Tier.GIVEN)
        raise Refusal(f"gets a {type(node.value).__name__}")
    matrix, node.dtype, transposed, stacked = operand
    own = reads.part(matrix, ref, "[0]")
    kind, dtype = reads.constant(type(matrix)).text, reads.constant(node.dtype).text
    reads.require(
        f"type({own.text}) is {kind} and {ref.text}[1] is {dtype} and {ref.text}[2] is {transposed}", Tier.GIVEN
    )
    inner = input_node(graph, reads, matrix, own, symbolic=False)
    node.shape, node.device, node.matrix = inner.shape[:: -1 if transposed else 1], inner.device, (inner, transposed)
    if stacked:
        reads.require(f"{ref.text}[3] == {stacked}", Tier.GIVEN)
        node.shape = (stacked, inner.shape[0] // stacked, inner.shape[1])
    return node
