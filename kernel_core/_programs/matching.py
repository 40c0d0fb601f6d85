"""The one matcher. It finds where a program computes what a function does.

An outline of the function suggests arguments. Then the function's own code is recorded on those, and must give the
very calls that the program has, on the same values, for all sizes that the guards admit.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice, product
from math import isclose
from typing import Any, NamedTuple

from .._errors import ArgumentError
from .._ops.parameters import REQUIRED, Parameter
from .graph import Graph, Node, Refusal, ancestors, nodes_in, roots
from .order import is_row_major, order_shows
from .patterns import BodyRecorder, Outline, Wild
from .sizes import Size, identical, settled
from .views import layout_of

_COMMUTING = ("add", "mul")
# A match must make these needless. Cheaper calls may stay for their other users.
_COSTLY = ("linear", "quantized_linear", "matmul", "attention", "softmax", "filled")
_MOST_GUESSES = 64


def _shows_another(node: Node) -> bool:
    return node.kind == "view" or node.name == "to"


def _chain(node: Node) -> list[Node]:
    """The node, and those whose values it shows, down to the one that computes them."""
    return [node, *_chain(node.args[0])] if _shows_another(node) else [node]


def family(node: Node) -> str:
    """What the call behind any views is, as far as an outline can tell."""
    name = _chain(node)[-1].name
    return "linear" if name == "quantized_linear" else name


class _Guess(NamedTuple):
    values: dict[str, tuple[bool, Any]]  # by parameter: whether it was seen through views, and what was seen
    nodes: dict[Node, Node]  # the program's for the outline's


def _unify(pattern: Any, found: Any, guess: _Guess) -> Iterator[_Guess]:
    if type(pattern) in (tuple, list):
        if type(found) in (tuple, list) and len(found) == len(pattern):
            yield from _unify_all(list(zip(pattern, found, strict=True)), guess)
        elif not nodes_in((pattern, found)):
            yield guess
    elif type(pattern) is not Node:
        if type(found) is not Node:
            name = pattern.name if type(pattern) is Wild else None
            yield guess._replace(values={name: (False, found)} | guess.values) if name else guess
    elif (inner := _chain(pattern)[-1]).kind == "hole":
        yield from _bind(inner.name, inner is not pattern, found, guess)
    elif type(found) is Node and family(found) == family(inner):
        found = _chain(found)[-1]
        if inner in guess.nodes:
            yield from [guess] * (guess.nodes[inner].name == found.name)
        elif found not in guess.nodes.values() and len(inner.args) == len(found.args):
            guess = guess._replace(nodes=guess.nodes | {inner: found})
            named = [(each, found.kwargs[name]) for name, each in inner.kwargs.items() if name in found.kwargs]
            for args in (found.args, found.args[::-1]) if found.name in _COMMUTING else (found.args,):
                yield from _unify_all([*zip(inner.args, args, strict=True), *named], guess)


def _unify_all(pairs: Sequence[tuple[Any, Any]], guess: _Guess) -> Iterator[_Guess]:
    if not pairs:
        yield guess
        return
    for each in _unify(*pairs[0], guess):
        yield from _unify_all(pairs[1:], each)


def _bind(name: str, indirect: bool, found: Any, guess: _Guess) -> Iterator[_Guess]:
    if type(found) is not Node and found is not None:
        return
    if name in guess.values:
        was_indirect, earlier = guess.values[name]
        if (earlier and family(earlier)) != (found and family(found)):
            return
        if indirect or not was_indirect:
            yield guess
            return
    yield guess._replace(values=guess.values | {name: (indirect, found)})


def same(left: Any, right: Any, known: dict[tuple[Node, Node], bool]) -> bool:
    """Whether two values are equal in every call. Sizes that merely happen to be are guarded."""
    if type(left) is Node or type(right) is Node:
        if left is right or type(left) is not type(right):
            return left is right
        if (left, right) not in known:
            known[left, right] = (
                left.dtype == right.dtype and left.shape == right.shape and _same_node(left, right, known)
            )
        return known[left, right]
    if type(left) in (tuple, list) and type(right) in (tuple, list):
        return len(left) == len(right) and all(same(a, b, known) for a, b in zip(left, right, strict=True))
    if type(left) is float and type(right) is float:
        return isclose(left, right, rel_tol=1e-8)  # a constant such as pi is written to more digits or fewer
    return bool(left == right)


def _same_node(left: Node, right: Node, known: dict[tuple[Node, Node], bool]) -> bool:
    one, other = layout_of(left), layout_of(right)
    if one.base is not left or other.base is not right:
        strides = zip(left.shape, one.strides, other.strides, strict=True)
        placed = one.offset == other.offset and all(identical(size, 1) or a == b for size, a, b in strides)
        return placed and same(one.base, other.base, known)
    if left.kind == "view" and right.kind == "view":  # reshapes that copy
        return same(left.args[0], right.args[0], known)
    if (
        left.name != right.name
        or not left.kind == right.kind in ("pure", "op")
        or left.kwargs.keys() != right.kwargs.keys()
    ):
        return False
    moot = "causal" if left.name == "attention" and identical(left.shape[2], 1) else None  # the one query is the last
    if not all(same(each, right.kwargs[name], known) for name, each in left.kwargs.items() if name != moot):
        return False
    return same(left.args, right.args, known) or (left.name in _COMMUTING and same(left.args, right.args[::-1], known))


class Pattern(NamedTuple):
    function: Callable[..., Any]
    parameters: Sequence[Parameter]
    mutates: Sequence[str]
    outline: Outline
    # Whether the arguments are worth a try, and what takes the place of the nodes that match; or None.
    admits: Callable[[Graph, dict[str, Any]], Any]
    build: Callable[[Graph, dict[str, Any], list[Node]], Sequence[Node] | None]


class Matcher:
    def __init__(self, graph: Graph) -> None:
        self.graph, self._recorder = graph, BodyRecorder(graph)

    def attempt(self, anchor: Node, work: Callable[[], Mapping[Node, Node] | None]) -> bool:
        """`work` adds nodes, and says which they replace. If it does not, or that is unsafe, nothing has happened."""
        graph, mark = self.graph, self.graph.sizes.mark()
        nodes, graph.nodes, graph.epoch = graph.nodes, [], anchor.epoch
        state, graph.may_repeat = graph.state(), True
        try:
            replacing = work()
        except (Refusal, ArgumentError, RuntimeError, IndexError, TypeError, ValueError):  # a wrong guess
            replacing = None
        new, graph.nodes = graph.nodes, nodes
        graph.restore(state)
        if replacing and self._is_safe(anchor, replacing, set(new)) and self._keeps_order(replacing):
            graph.replace(replacing, new, anchor)
            return True
        graph.sizes.undo(mark)
        return False

    def _is_safe(self, anchor: Node, replacing: Mapping[Node, Node], new: set[Node]) -> bool:
        for old, made in replacing.items():
            if (old.dtype, old.device, old.requires_grad) != (made.dtype, made.device, made.requires_grad):
                return False
            if old.shape != made.shape or not self.graph.written.isdisjoint(roots(old)):
                return False
        needed = ancestors(replacing.values())
        if not needed.keys().isdisjoint(replacing) or any(each.kind == "kept" for each in new & needed.keys()):
            return False
        inside = ancestors(replacing, lambda node: node in needed or node.kind in ("kept", "input"))
        # A write between two of the calls might have changed what one of them read.
        if any(
            each.epoch != anchor.epoch or each in self.graph.written
            for each in inside
            if each.name not in ("permute", "narrow", "expand")
        ):
            return False
        costly = _COSTLY if self.graph.may_repeat else (*_COSTLY, "rms_norm", "layer_norm")
        return self.graph.live(replacing).isdisjoint(each for each in inside if each.name in costly)

    def _keeps_order(self, replacing: Mapping[Node, Node]) -> bool:
        return all(is_row_major(self.graph, each) for each in order_shows(self.graph) if each in replacing)

    def rewrite(self, pattern: Pattern, anchor: Node) -> bool:
        """Replaces one match whose first result is `anchor`, or a view of it."""
        first, *others = pattern.outline.outputs
        for start in _unify(first, anchor, _Guess({}, {})):
            for guess in self._others(others, start):
                for arguments in islice(_arguments(pattern, guess), _MOST_GUESSES):
                    if self.attempt(anchor, lambda: self._replacing(pattern, guess, arguments)):  # noqa: B023
                        return True
        return False

    def _others(self, outputs: Sequence[Node], guess: _Guess) -> Iterator[_Guess]:
        if not outputs:
            yield guess
            return
        is_found, name = _chain(outputs[0])[-1] in guess.nodes, family(outputs[0])
        candidates = (
            [] if is_found else [each for each in self.graph.nodes if not _shows_another(each) and family(each) == name]
        )
        for each in [guess] if is_found else (more for node in candidates for more in _unify(outputs[0], node, guess)):
            yield from self._others(outputs[1:], each)

    def _is_same(self, node: Node, wanted: Node, known: dict[tuple[Node, Node], bool]) -> bool:
        """That two nodes differ needs no guard: at worst a match is missed."""
        mark, count = self.graph.sizes.mark(), len(known)
        if same(node, wanted, known):
            return True
        self.graph.sizes.undo(mark)
        while len(known) > count:
            known.popitem()
        return False

    def _replacing(self, pattern: Pattern, guess: _Guess, arguments: dict[str, Any]) -> dict[Node, Node] | None:
        if not pattern.admits(self.graph, arguments):
            return None
        result, after = self._recorder.run(pattern.function, arguments)
        results = nodes_in((result, [after[name] for name in pattern.mutates]))
        known: dict[tuple[Node, Node], bool] = {}
        shown: dict[Node, list[Node]] = {}
        for node in self.graph.live():
            shown.setdefault(_chain(node)[-1], []).append(node)
        targets = []
        for output, wanted in zip(pattern.outline.outputs, results, strict=True):
            base = guess.nodes.get(_chain(output)[-1])
            targets.append([each for each in shown.get(base, ()) if self._is_same(each, wanted, known)])  # type: ignore[arg-type]
        made = pattern.build(self.graph, arguments, results) if all(targets) else None
        if made is None:
            return None
        return {old: new for olds, new in zip(targets, made, strict=True) for old in olds}


def _arguments(pattern: Pattern, guess: _Guess) -> Iterator[dict[str, Any]]:
    """A parameter that was seen only through views may be any node on the way."""
    options = []
    for each in pattern.parameters:
        unseen = (False, pattern.outline.settings.get(each.name, each.default))
        indirect, value = guess.values.get(each.name, unseen)
        if value is REQUIRED or (value is None and not each.nullable):
            return
        value = settled(value)
        value = float(value) if each.kind == "float" and type(value) in (int, Size) else value
        options.append(_chain(value) if indirect and type(value) is Node else [value])
    for values in product(*options):
        yield {each.name: value for each, value in zip(pattern.parameters, values, strict=True)}
