"""From torch calls to ops, and from ops to the fused ops that the selector would run."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import setitem
from typing import Any
from weakref import WeakKeyDictionary

import torch

from .._ops.op import OPS, Op
from .._plugins.records import PARTS, Kernel
from .._selection.choice import select
from .._selection.contenders import Contender
from .._selection.pinned import PinnedRanking
from .._selection.process import all_ops
from .._selection.ranking import ranking
from .._torch import any_autocast
from . import calls
from .graph import Graph, Node, ancestors, nodes_in, roots
from .growth import exact, grown
from .idioms import IDIOMS
from .matching import Matcher, Pattern, family
from .patterns import Outline, outlines
from .sizes import identical
from .views import is_whole, layout_of, narrow, permute, reshape

_outlines: WeakKeyDictionary[Callable[..., Any], list[Outline]] = WeakKeyDictionary()


def _outlines_of(function: Callable[..., Any], *more: Any) -> list[Outline]:
    """Having none may be the passing result of a patch to torch."""
    if not _outlines.get(function):
        _outlines[function] = outlines(function, *more)
    return _outlines[function]


def _linear(graph: Graph, x: Node, weight: Node, bias: Node | None) -> Node | None:
    """`weight` is (outputs, inputs)."""
    is_turned = weight.name == "permute"
    packed = weight.args[0] if is_turned else weight
    if packed.matrix:
        weight, transposed = packed.matrix
        if weight.dtype is None:
            if transposed != is_turned:
                return None
            if x.dtype.itemsize < packed.dtype.itemsize:  # a layer that a half model keeps in float32
                x = calls.cast(graph, x, packed.dtype)
            return graph.op(OPS["quantized_linear"], (x, weight, bias), dict(quantize_input=True))  # type: ignore[no-any-return]
        weight = weight if transposed == is_turned else permute(graph, weight, 1, 0)
    made: Node = graph.op(OPS["linear"], (x, weight, bias), {})
    # Autocast keeps a weight's cast for torch's own call, and nothing is fused under it.
    return None if any_autocast() and not packed.matrix and _only_wraps_torch(graph, made) else made


def _product(graph: Graph, node: Node) -> Node | None:
    given: Any = (*node.args[1:], node.args[0]) if node.name == "addmm" else (*node.args, None)
    x, weight, bias = given[:3]
    if weight.ndim != 2 or not node.dtype.is_floating_point:
        return None
    if node.name != "linear":
        if any(each.kind != "input" for each in roots(weight)):
            return None
        weight = weight.args[0] if weight.name == "permute" else permute(graph, weight, 1, 0)
    # Rows that were flattened for the product, as `addmm` needs them, go in as they were.
    is_flattened = x.name in ("view", "reshape") and x.kind == "view" and x.args[0].shape[-1:] == x.shape[-1:]
    made = _linear(graph, x.args[0] if is_flattened and node.name == "addmm" else x, weight, bias)
    return made and reshape(graph, made, node.shape)


def _torch_norm(graph: Graph, node: Node) -> Node | None:
    x, shape, *parameters, eps = node.args
    if len(shape) != 1 or not x.dtype.is_floating_point:
        return None
    if eps is None:  # torch takes that of the dtype in which it computes
        eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    return graph.op(OPS[node.name.removeprefix("torch_")], (x, *parameters, eps), {})  # type: ignore[no-any-return]


def _narrower(node: Any) -> Any:
    """What a cast has widened, if it is one that loses nothing."""
    widens = type(node) is Node and node.name == "to" and node.args[0].dtype.is_floating_point
    return node.args[0] if widens and node.args[0].dtype.itemsize < node.dtype.itemsize else node


def _unwidened(graph: Graph, node: Node) -> Node | None:
    """Kernels compute in float32 or wider anyway, and round once."""
    inner = node.args[0]
    if inner.kind != "op" or inner.name not in ("rms_norm", "layer_norm", "rope"):
        return None
    arguments = {name: _narrower(each) for name, each in inner.kwargs.items()}
    return graph.op(inner.fn, (), arguments) if arguments["x"].dtype == node.dtype else None


def _undone(graph: Graph, node: Node) -> Node | None:
    """Views that cancel."""
    layout = layout_of(node)
    is_same = layout.base.kind == "op" and node.ndim == layout.base.ndim and is_whole(node, layout)
    return layout.base if is_same and all(map(identical, node.shape, layout.base.shape)) else None


def _transposed_first(graph: Graph, node: Node) -> Node | None:
    """A norm of heads is the same before their transpose and after, and our composites have it after."""
    norm, order = node.args
    if norm.kind != "op" or norm.name != "rms_norm" or order != (0, 2, 1, 3):
        return None
    return graph.op(norm.fn, (), norm.kwargs | {"x": permute(graph, norm.kwargs["x"], order)})  # type: ignore[no-any-return]


def _attention(graph: Graph, node: Node) -> Node | None:
    q, k, v, mask, _, causal = node.args
    if causal:  # torch aligns the first query with the first key, and the op the last with the last
        if mask is not None or k.shape[2] < q.shape[2]:
            return None
        k, v = (narrow(graph, each, 2, 0, q.shape[2]) for each in (k, v))
    if not (node.kwargs["enable_gqa"] or k.shape[1] == q.shape[1]):
        return None
    scale = node.kwargs["scale"]
    if type(scale) is float and (unscaled := _unscaled(graph, q)):
        q, scale = unscaled[0], scale * unscaled[1]
    made: Node = graph.op(OPS["attention"], (q, k, v, mask), dict(causal=bool(causal), scale=scale))
    # The op's contiguous result, and its care for NaN behind a mask, cost copies that only a cache's fusion repays.
    has_cache = any(each.name == "room" for each in ancestors([k]))
    return None if not has_cache and _only_wraps_torch(graph, made) else made


def plugins_kernel(graph: Graph, call: Node) -> Kernel | None:
    """The one that would serve an op's call, unless that is the reference."""
    chosen = select(graph.checked(call.fn, call.kwargs).request).chosen
    return chosen.registered.kernel if chosen and chosen.registered and not chosen.reference else None


def _only_wraps_torch(graph: Graph, call: Node) -> bool:
    kernel = plugins_kernel(graph, call)
    return kernel is not None and kernel.wraps_torch


def _unscaled(graph: Graph, q: Node) -> tuple[Node, float] | None:
    """Queries without the factor that they got before they were split into heads, and that factor."""
    keeps_elements = q.kind == "view" and q.name in ("view", "reshape", "contiguous", "permute")
    if keeps_elements and (inner := _unscaled(graph, q.args[0])):
        source, factor = inner
        return permute(graph, source, q.args[1]) if q.name == "permute" else reshape(graph, source, q.shape), factor
    if q.kind == "pure" and q.name == "mul" and not graph.written and type(factor := q.args[-1]) is float:
        return (q.args[0], factor) if 0 < factor < 1 and q.args[0].dtype == q.dtype else None
    return None


def _appended(graph: Graph, node: Node) -> Node | None:
    """A tensor that is joined to the one whose place it takes, or that starts such a series."""
    (*old, new), dim = node.args[0], node.args[1] + node.ndim
    stored = [each for each in graph.outputs[1] if any(layout_of(value).base is node for value in nodes_in(each))]
    places = [each[1:3] for each in stored if each[0] is setitem]
    if not stored or node.requires_grad or len(old) > 1 or any(each.dtype != node.dtype for each in node.args[0]):
        return None
    if old and (old[0].kind != "input" or old[0].place not in places or graph.written or old[0].device != new.device):
        return None
    if identical(new.shape[dim], 0):
        return None
    fn, args = (grown, (*old[0].place, node.shape, dim)) if old else (exact, (node.shape, node.dtype, node.device))
    room = graph.add("pure", "room", fn, args, {}, node.shape, node.dtype, node.device)
    return calls.filled(graph, room, narrow(graph, room, dim, node.shape[dim] - new.shape[dim], new.shape[dim]), new)


# What needs no pattern, by the name of the node.
_DIRECT: dict[str, Callable[[Graph, Node], Node | None]] = {
    **dict.fromkeys(("linear", "matmul", "addmm"), _product),
    **dict.fromkeys(("torch_layer_norm", "torch_rms_norm"), _torch_norm),
    "to": _unwidened,
    "scaled_dot_product_attention": _attention,
    "cat": _appended,
}


def _idioms() -> dict[str, list[Pattern]]:
    found: dict[str, list[Pattern]] = {}
    for spelling, parameters, meaning in IDIOMS:
        for outline in _outlines_of(spelling, parameters):
            pattern = Pattern(spelling, parameters, (), outline, lambda *_: True, partial(_meant, meaning))
            found.setdefault(family(outline.outputs[0]), []).append(pattern)
    return found


def _meant(meaning: Any, graph: Graph, arguments: dict[str, Any], results: list[Node]) -> list[Node] | None:
    made = meaning(graph, **arguments)
    return None if made is None else [made]


def lower(matcher: Matcher) -> None:
    """Turns each spelling of an op into the op, earlier calls first."""
    graph, idioms, tried = matcher.graph, _idioms(), set()
    graph.replace({}, [], None)
    while node := next((each for each in graph.nodes if each not in tried), None):
        tried.add(node)
        direct = _DIRECT.get(node.name) if node.kind == "pure" else _undone if node.kind == "view" else None
        if direct and matcher.attempt(node, partial(_directly, direct, graph, node)):
            continue
        if node.kind in ("pure", "op") and node.name != "to":
            any(matcher.rewrite(each, node) for each in idioms.get(family(node), ()))


def _directly(direct: Callable[[Graph, Node], Node | None], graph: Graph, node: Node) -> dict[Node, Node] | None:
    made = direct(graph, node)
    return None if made is None else {node: made}


def _is_fused(contender: Contender) -> bool:
    return not (contender.excluded_because or contender.reference or contender.backend == PARTS)


def _fused(op: Op, graph: Graph, arguments: dict[str, Any], results: list[Node]) -> Sequence[Node] | None:
    """The op, unless its parts outrank every kernel that it has. One that declines these sizes may take the next."""
    choice = select(graph.checked(op, arguments).request)
    heard = [each for each, _ in choice.verdicts]
    has_kernel = choice.chosen and any(map(_is_fused, heard[-1:] if choice.call.needs_grad else heard))
    if not has_kernel and not (choice.profile or choice.misfit):  # a profile's word on the op is for each call to obey
        return None
    graph.may_repeat = bool(choice.chosen and _is_fused(choice.chosen))  # the parts would make a call of it
    made = graph.op(op, (), arguments, like=[(each.shape, each.dtype) for each in results[: op.returns]])
    call = graph.nodes[-1 if op.returns < 2 else -1 - op.returns]
    written = nodes_in([arguments[name] for name in op.mutates])
    after = [graph.add("pure", "after", None, (each, call), {}, each.shape, each.dtype) for each in written]
    return [*nodes_in(made), *after]


def _admitted(op: Op, graph: Graph, arguments: dict[str, Any]) -> bool:
    graph.op_outputs(op, arguments)
    return True


def _standing(op: Op, device: torch.device) -> Any:
    """That of its best fused kernel, or None if it has none and no profile has a word on it."""
    ranked = ranking(op, device, None)
    best = next(filter(_is_fused, ranked.contenders), None)
    if isinstance(ranked, PinnedRanking) and ranked.lookup.pins:
        return (best or ranked.contenders[0])._replace(pinned=True).standing
    return best and best.standing


def _composites(device: torch.device) -> Iterator[tuple[Any, Pattern]]:
    for op in all_ops():
        if op.parts and (standing := _standing(op, device)):
            ways = partial(_admitted, op), partial(_fused, op)
            for outline in _outlines_of(op.parts, op.parameters, op.mutates):
                if outline.size > 1:
                    yield (
                        (standing, -outline.size, op.returns),
                        Pattern(op.parts, op.parameters, op.mutates, outline, *ways),
                    )


def fuse(matcher: Matcher) -> None:
    """Where two matches overlap, the kernel that ranks higher wins, and then the larger pattern."""
    graph = matcher.graph
    devices = {each.device for each in graph.nodes if each.kind == "op"}
    if len(devices) != 1 or any_autocast() or sum(each.kind != "input" for each in graph.nodes) < 2:
        return  # under autocast, the ops of a body would each cast in their own way
    for _, pattern in sorted(_composites(devices.pop()), key=lambda each: each[0]):
        name = family(pattern.outline.outputs[0])
        for node in [each for each in graph.nodes if each.name == "permute"] if "keys" in pattern.mutates else ():
            matcher.attempt(node, partial(_directly, _transposed_first, graph, node))
        for node in [
            each for each in graph.nodes if each.kind in ("pure", "op") and each.name != "to" and family(each) == name
        ]:
            if node in graph.nodes:
                matcher.rewrite(pattern, node)
