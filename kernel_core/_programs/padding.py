"""Rewrites a layer's program to skip the positions that its attention's mask hides.

It is done only if all else treats each position by itself, so that the real positions get the values that they had.
"""

from typing import Any, NoReturn

from .._ops.op import OPS
from . import calls
from .graph import Graph, Node, Refusal, ancestors, mapped, nodes_in
from .matching import Matcher
from .packing import Packing
from .sizes import Symbol, hint, identical
from .views import contiguous, narrow, permute, reshape

_PACKING = "packing"
_ROWS = f"{_PACKING}.rows"
# Of each op that treats rows one by one, the arguments that have rows.
_BY_ROWS = {
    **dict.fromkeys(("linear", "quantized_linear", "rms_norm", "layer_norm"), ("x",)),
    "gated_activation": ("gate", "up"),
    "rope": ("x", "cos", "sin"),
}
_ALONG_A_DIMENSION = ("mean", "sum", "var", "softmax", "cat", "stack")
_HEADS_FIRST = (0, 2, 1, 3)


class _Rewrite:
    """A packed node has one sequence, of all real positions. `axis` is the dimension that counts them."""

    def __init__(self, matcher: Matcher, attentions: list[Node]) -> None:
        self.graph, self.attentions = matcher.graph, attentions
        self.obstacle = "its result lies in memory otherwise than a packed one would"
        self._everything = list(self.graph.nodes)
        self._packed: dict[tuple[Node, int], Node] = {}

    def _refuse(self, obstacle: str) -> NoReturn:
        self.obstacle = obstacle
        raise Refusal(obstacle)

    def replacing(self) -> dict[Node, Node]:
        graph, mask = self.graph, self.attentions[0].kwargs["mask"]
        results = [
            each for each in nodes_in(graph.outputs[0]) if not ancestors([each]).keys().isdisjoint(self.attentions)
        ]
        if mask.device.type != "cpu":
            self._refuse("reading the mask would make the host wait for the device")
        if not results or any(each.ndim != 3 for each in results):
            self._refuse("it gives more than a vector for each position")
        # What the layer before may have given, with zeros for its padding.
        states = [each for each in self._everything if each.kind == "input" and each.ndim == 3]
        self._states = {each for each in states if hint(each.shape[2]) == hint(results[0].shape[2])}
        self._dependent = self._states.copy()
        for node in self._everything:
            self._dependent.update([node] * (not self._dependent.isdisjoint(node.inputs())))
        others = [*nodes_in(graph.outputs), *(each for each in self._everything if each.kind == "kept")]
        if graph.effects or not self._dependent.isdisjoint(each for each in (*others, mask) if each not in results):
            self._refuse("it keeps or draws something for each position, or makes a call that may mix them")

        self._mask = reshape(graph, mask, (*[1] * (4 - mask.ndim), *mask.shape))
        batch, length = results[0].shape[:2]
        # Calls that treat rows one by one do the same for none or one, so no program is made for those.
        self._rows = graph.sizes.new(_ROWS, Symbol(hint(batch) * hint(length), least=2))
        self._packing = graph.add("pure", _PACKING, Packing, (self._mask, batch, length), {}, (), mask.dtype)
        self._packing.requires_grad, self._packing.variable = False, _PACKING
        return {each: self._call("unpack", each.shape, self._pack(each, 1)) for each in results}

    def _call(self, name: str, shape: Any, *args: Node, **kwargs: Any) -> Node:
        dtype = kwargs.get("dtype", args[0].dtype)
        return self.graph.add("pure", name, getattr(Packing, name), (self._packing, *args), kwargs, shape, dtype)

    def _pack(self, node: Node, axis: int) -> Node:
        if (node, axis) not in self._packed:
            is_state = node in self._states and axis == 1
            made = (
                self._computed(node, axis) if node in self._dependent and not is_state else self._gathered(node, axis)
            )
            self._packed[node, axis] = made or self._refuse(f"its {node.name} may mix positions")
        return self._packed[node, axis]

    def _gathered(self, node: Node, axis: int) -> Node:
        order = [0, axis, *(dim for dim in range(1, node.ndim) if dim != axis)]
        turned = permute(self.graph, node, order)
        packed = self._call("pack", (1, self._rows, *turned.shape[2:]), turned)
        return permute(self.graph, packed, [order.index(dim) for dim in range(node.ndim)])

    def _operand(self, value: Any, node: Node, axis: int) -> Any:
        """An argument that broadcasts against `node`."""
        if type(value) is not Node:
            return value
        if value in self._dependent:
            is_full = value.ndim == node.ndim and identical(value.shape[axis], 1) == identical(node.shape[axis], 1)
            return self._pack(value, axis) if is_full else self._refuse(f"its {node.name} may mix positions")
        aligned = reshape(self.graph, value, (*[1] * (node.ndim - value.ndim), *value.shape))
        is_shared = identical(aligned.shape[0], 1) and identical(aligned.shape[axis], 1)
        return value if is_shared else self._pack(aligned, axis)

    def _computed(self, node: Node, axis: int) -> Node | None:
        graph = self.graph
        if node.kind == "view":
            return self._viewed(node, axis)
        if node in self.attentions:
            return self._attended(node) if axis == 2 else None
        if node.kind == "op" and node.name in _BY_ROWS and axis < node.ndim - 1:
            rows = {name: self._operand(node.kwargs[name], node, axis) for name in _BY_ROWS[node.name]}
            shared = nodes_in([each for name, each in node.kwargs.items() if name not in rows])
            return graph.op(node.fn, (), node.kwargs | rows) if self._dependent.isdisjoint(shared) else None
        if node.kind != "pure":
            return None
        if node.name in _ALONG_A_DIMENSION:
            sources = node.inputs()
            if min(each.ndim for each in (*sources, node)) + node.args[1] <= axis:
                return None
            args = mapped(node.args, lambda each: self._pack(each, axis) if type(each) is Node else each)
            kwargs = node.kwargs
        elif node.name in calls.BY_ELEMENTS or node.name == "to":
            args, kwargs = mapped((node.args, node.kwargs), lambda each: self._operand(each, node, axis))
        else:
            return None
        return graph.add("pure", node.name, node.fn, args, kwargs, self._shape(node, axis), node.dtype)

    def _shape(self, node: Node, axis: int) -> tuple[Any, ...]:
        return 1, *node.shape[1:axis], self._rows, *node.shape[axis + 1 :]

    def _viewed(self, node: Node, axis: int) -> Node | None:
        graph, (source, *options) = self.graph, node.args
        if node.name == "permute":
            order = options[0]
            return permute(graph, self._pack(source, order[axis]), order) if order[0] == 0 else None
        if node.name == "contiguous":
            return contiguous(graph, self._pack(source, axis))
        if node.name == "narrow":
            dim, start, step = options
            return (
                None if dim in (0, axis) else narrow(graph, self._pack(source, axis), dim, start, node.shape[dim], step)
            )
        keeps_rows = source.ndim > axis and all(map(identical, source.shape[: axis + 1], node.shape))
        if node.name in ("view", "reshape") and keeps_rows:
            return reshape(graph, self._pack(source, axis), self._shape(node, axis))
        return None

    def _attended(self, node: Node) -> Node:
        options = dict(node.kwargs)
        *heads, mask = (options.pop(name) for name in ("q", "k", "v", "mask"))
        of_q, of_k, of_v = (self._states.intersection(ancestors([each])) for each in heads)
        if not (of_v and of_v <= of_k == of_q):
            self._refuse("it attends to another sequence")
        if mask is not self.attentions[0].kwargs["mask"] or options["window"] is not None:
            self._refuse("its attention has a window, or several masks")
        shape = (1, self._rows, node.shape[1], node.shape[3])
        attended = self._call(
            "attention", shape, *(self._pack(each, 2) for each in heads), self._mask, dtype=node.dtype, **options
        )
        return permute(self.graph, attended, _HEADS_FIRST)


def drop_padding(matcher: Matcher) -> str:
    """What the report is to say of the program's padding."""
    attentions = [each for each in matcher.graph.nodes if each.fn is OPS["attention"]]
    if not attentions:
        attends = any(each.name in ("softmax", "scaled_dot_product_attention") for each in matcher.graph.nodes)
        return "padding is kept, since its attention is not the op" * attends
    if attentions[0].kwargs["mask"] is None or identical(attentions[0].kwargs["k"].shape[2], 1):
        return ""
    rewrite = _Rewrite(matcher, attentions)
    is_dropped = matcher.attempt(attentions[0], rewrite.replacing)
    return "padding is dropped" if is_dropped else f"padding is kept, since {rewrite.obstacle}"


def misfit(graph: Graph) -> str | None:
    """A guard runs before the mask is read, so none can be kept on the number of real positions."""
    is_guarded = any(_ROWS in each for each in graph.sizes.guards)
    return "a fused op in it depends on the number of positions" if is_guarded else None
