"""What a program's ops save for their backward pass."""

from collections.abc import Iterable

from .._calling.gradients import recomputable
from .._ops.arguments import items
from .._torch import METHODS
from .graph import Graph, Node, nodes_in, roots

# Each passes once over its inputs, which its own backward pass needs.
_CHEAP = ("rms_norm", "layer_norm", "gated_activation")


def _roots(nodes: Iterable[Node]) -> set[Node]:
    return {root for each in nodes for root in roots(each)}


def _last_to(graph: Graph, place: int) -> None:
    graph.nodes.insert(place, graph.nodes.pop())


def normed_by_torch(graph: Graph) -> set[Node]:
    """The inputs of torch's own layer norm, which lowering makes the same op as one that is spelled out."""
    return {each.args[0] for each in graph.nodes if each.name == "torch_layer_norm"}


def _unsaved(call: Node, normed: set[Node]) -> set[Node]:
    """The inputs that the op saves and its spelling in torch does not."""
    if call.name == "gated_activation":
        return set() if call.kwargs["gate"].requires_grad else set(call.inputs())
    x = call.kwargs["x"]
    # Spelled out, a layer norm saves only a centred copy, and half precision is normed as a wider one.
    is_centred = call.name == "layer_norm" and x not in normed
    return {x} if is_centred or x.dtype.itemsize < 4 or not x.requires_grad else set()


def _copy_unsaved(graph: Graph, call: Node, normed: set[Node]) -> None:
    """The code or its caller may go on to write to them."""
    reachable = graph.written | _roots(nodes_in(graph.outputs))
    for x in filter(_unsaved(call, normed).__contains__, dict.fromkeys(call.inputs())):
        if any(each.kind == "input" or each in reachable for each in roots(x)):
            copy = graph.add("pure", "clone", METHODS.clone, (x,), {}, x.shape, x.dtype)
            _last_to(graph, graph.nodes.index(call))
            call.rewire({x: copy})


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


def arrange_saving(graph: Graph, normed: set[Node]) -> None:
    for node in [each for each in graph.nodes if each.kind == "op" and each.name in _CHEAP and each.requires_grad]:
        _copy_unsaved(graph, node, normed)
        _recompute(graph, node)
