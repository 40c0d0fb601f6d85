"""What a program's ops save for their backward pass."""

from collections.abc import Iterable

from .._calling.gradients import recomputable
from .._ops.arguments import items
from .._torch import METHODS
from .graph import Graph, Node, nodes_in, roots

_NORMS = ("rms_norm", "layer_norm")
# Each passes once over its inputs, which its own backward pass needs.
_CHEAP = (*_NORMS, "gated_activation")


def _learning(graph: Graph, names: Iterable[str]) -> list[Node]:
    return [each for each in graph.nodes if each.kind == "op" and each.name in names and each.requires_grad]


def _roots(nodes: Iterable[Node]) -> set[Node]:
    return {root for each in nodes for root in roots(each)}


def _last_to(graph: Graph, place: int) -> None:
    graph.nodes.insert(place, graph.nodes.pop())


def _copy_unsaved_input(graph: Graph, norm: Node) -> None:
    """A norm's own code saves no input that is constant or in half precision, so it or its caller may write to that."""
    x = norm.kwargs["x"]
    reachable = graph.written | _roots(nodes_in(graph.outputs))
    is_unsaved = x.dtype.itemsize < 4 or not x.requires_grad
    if is_unsaved and any(each.kind == "input" or each in reachable for each in roots(x)):
        copy = graph.add("pure", "clone", METHODS.clone, (x,), {}, x.shape, x.dtype)
        _last_to(graph, graph.nodes.index(norm))
        norm.rewire({x: copy})


def _keeps(call: Node, node: Node) -> bool:
    given = [(name, each) for name, each in items(call.kwargs) if type(each) is Node]
    learning = {name for name, each in given if each.requires_grad}
    return bool(learning) and any(each is node and call.fn.gradients_read(name, learning) for name, each in given)


def _recompute(graph: Graph, node: Node) -> None:
    """Only the ops get the tensor that knows its source, so no other code can change it before they have run."""
    users = [each for each in graph.nodes if each.kind == "op" and _keeps(each, node)]
    if users and graph.written.isdisjoint(_roots([node, *node.inputs()])):
        known = graph.add("pure", "recomputable", recomputable, (node, *node.inputs()), {}, node.shape, node.dtype)
        _last_to(graph, graph.nodes.index(node) + 1)
        for each in users:
            each.rewire({node: known})


def arrange_saving(graph: Graph) -> None:
    for norm in _learning(graph, _NORMS):
        _copy_unsaved_input(graph, norm)
    for node in _learning(graph, _CHEAP):
        _recompute(graph, node)
