"""With gradients, an op does not keep an input that is cheap to compute again from what is kept anyway."""

from .._calling.gradients import recomputable
from .._ops.arguments import items
from .graph import Graph, Node, roots

# Each passes once over its inputs, which its own backward pass needs.
_CHEAP = ("rms_norm", "layer_norm", "gated_activation")


def _keeps(call: Node, node: Node) -> bool:
    given = [(name, each) for name, each in items(call.kwargs) if type(each) is Node]
    learning = {name for name, each in given if each.requires_grad}
    return any(each is node and call.fn.gradients_read(name, learning) for name, each in given)


def recompute(graph: Graph) -> None:
    """Only the ops get the tensor that knows its source, so no other code can change it before they have run."""
    for node in [each for each in graph.nodes if each.kind == "op" and each.name in _CHEAP and each.requires_grad]:
        users = [each for each in graph.nodes if each.kind == "op" and _keeps(each, node)]
        if users and graph.written.isdisjoint(root for each in (node, *node.inputs()) for root in roots(each)):
            known = graph.add("pure", "recomputable", recomputable, (node, *node.inputs()), {}, node.shape, node.dtype)
            graph.nodes.insert(graph.nodes.index(node) + 1, graph.nodes.pop())
            for each in users:
                each.rewire({node: known})
