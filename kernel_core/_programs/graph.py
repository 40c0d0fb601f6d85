"""A program: torch calls and ops in a straight line, over tensors of which only the metadata is known."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

import torch

from .._calling.request import CheckedCall, check_call
from .._ops.op import Op
from .._specs import QuantizedSpec, TensorSpec
from .sizes import Size, Sizes, as_size, hint

# input: read from outside.  view: shows another node's values.  pure: a torch call that is known to have no effect.
# op: one of ours.  kept: any other call, which stays, in its order.  hole: a parameter of a pattern.
Kind = Literal["input", "view", "pure", "op", "kept", "hole"]
_T = TypeVar("_T")
_MOST_NODES = 1000  # a layer has a hundred or two. More are a loop over tokens, which matching would be slow on


class Refusal(BaseException):
    """Why the code must run as written. It is no `Exception`, so that the code's own handlers let it pass."""


class Meta(NamedTuple):
    """As much of a tensor as an op's checks read."""

    shape: tuple[Any, ...]
    dtype: Any

    @property
    def ndim(self) -> int:
        return len(self.shape)


@dataclass(eq=False, repr=False, slots=True)
class Node:
    kind: Kind
    name: str  # the same for all spellings of a function; an input's is its variable
    fn: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    shape: tuple[Any, ...] = ()
    dtype: Any = None  # None for a quantized weight, and for several results
    device: Any = None
    requires_grad: bool = False
    epoch: int = 0  # how many writes to tensors come before it
    follows: "Node | None" = None  # the kept node before it
    is_shared: bool = False  # another tensor may show its memory
    variable: str | None = None  # its name in the generated code, if a size refers to it
    # Of an input:
    value: Any = None  # the real one, while the recording lasts
    place: tuple[Any, Any] | None = None  # the variable of the dict that holds it, and its key
    matrix: "tuple[Node, bool] | None" = None  # what ops take for a packed weight, and whether that is its transpose

    _inputs: list["Node"] | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def inputs(self) -> list["Node"]:
        if self._inputs is None:
            self._inputs = nodes_in((self.args, self.kwargs))
        return self._inputs

    def rewire(self, replacing: Mapping["Node", "Node"]) -> None:
        if not replacing.keys().isdisjoint(self.inputs()):
            (self.args, self.kwargs), self._inputs = renamed((self.args, self.kwargs), replacing), None


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """With `change` applied to all that is no plain container."""
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([mapped(each, change) for each in value])
    if kind is dict:
        return {key: mapped(each, change) for key, each in value.items()}
    if kind is slice:
        return slice(*mapped((value.start, value.stop, value.step), change))
    return change(value)


def renamed(value: Any, replacing: Mapping[Node, Node]) -> Any:
    return mapped(value, lambda each: replacing.get(each, each) if type(each) is Node else each)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    mapped(value, found.append)
    return found


def nodes_in(value: Any) -> list[Node]:
    """As `leaves` would find them. Matching spends much of its time here."""
    kind = type(value)
    if kind is not tuple and kind is not list and kind is not dict:
        return [value] if kind is Node else []
    found = []
    for each in value.values() if kind is dict else value:
        if type(each) is Node:
            found.append(each)
        elif type(each) in (tuple, list, dict):
            found += nodes_in(each)
    return found


def ancestors(nodes: Iterable[Node], stop: Callable[[Node], bool] = lambda node: False) -> dict[Node, None]:
    """The nodes and all that they need, each after what it needs."""
    found: dict[Node, None] = {}
    stack = [(each, False) for each in reversed(list(nodes))]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            found[node] = None
        elif node not in found and not stop(node):
            stack.append((node, True))
            stack += [(each, False) for each in (*reversed(node.inputs()), node.follows) if each]
    return found


def roots(node: Node) -> Iterator[Node]:
    """The nodes whose memory this one may show."""
    if node.kind != "view":
        yield node
    for each in (
        node.args[:1] if node.kind == "view" else node.inputs() if node.is_shared and node.kind == "kept" else ()
    ):
        yield from roots(each)


def spec_of_node(value: Any) -> Any:
    if type(value) is not Node:
        return hint(value)
    shape = tuple(map(hint, value.shape))
    is_frozen = value.kind == "input" and value.kwargs.get("frozen", False)
    if value.dtype is None:
        return QuantizedSpec(shape, value.kwargs["bits"], value.kwargs["group_size"], value.device, is_frozen)
    return TensorSpec(shape, None, value.dtype, value.device, requires_grad=value.requires_grad, frozen=is_frozen)


class Graph:
    def __init__(self) -> None:
        self.sizes = Sizes()
        self.nodes: list[Node] = []
        self.outputs: Any = ()  # the result and the writes, as plain containers
        self.written: set[Node] = set()
        self.epoch = 0
        self.effects: set[Node] = set()  # they write or draw, so the code cannot be run afresh once one has run
        self.has_drawn = False
        self.is_written_later = False  # whether code after the program is known to write to tensors
        self.may_repeat = True  # whether the rewrite that is being tried may compute a norm a second time
        self.gradients = torch.is_grad_enabled()
        self.facts: dict[tuple[Callable[..., Any], Node | None, tuple[Any, ...]], Any] = {}
        self._last_kept: Node | None = None

    def add(
        self,
        kind: Kind,
        name: str,
        fn: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        shape: Iterable[Any],
        dtype: Any,
        device: Any = None,
    ) -> Node:
        if len(self.nodes) == _MOST_NODES and not self.outputs:  # rewrites may add a few
            raise Refusal(f"makes more than {_MOST_NODES} calls")
        node = Node(kind, name, fn, args, kwargs, tuple(shape), dtype, device, epoch=self.epoch)
        inputs = node.inputs()
        if device is None:  # a scalar on the CPU may join tensors elsewhere
            node.device = next((each.device for each in inputs if each.device.type != "cpu"), inputs[0].device)
        learns = kind == "view" or (self.gradients and (dtype is None or dtype.is_floating_point))
        node.requires_grad = learns and any(each.requires_grad for each in inputs)
        if kind == "kept":
            node.follows, self._last_kept = self._last_kept, node
        self.nodes.append(node)
        return node

    def state(self) -> tuple[Node | None, set[Node]]:
        return self._last_kept, self.written.copy()

    def restore(self, state: tuple[Node | None, set[Node]]) -> None:
        """Forgets the effects of nodes that were only tried."""
        self._last_kept, self.written = state

    def item(self, results: Node, index: int, shape: Iterable[Any], dtype: Any, device: Any = None) -> Node:
        kind: Kind = "kept" if results.kind == "kept" else "pure"
        node = self.add(kind, "item", None, (results, index), {}, shape, dtype, device)
        node.is_shared = results.is_shared
        return node

    def write(self, targets: Iterable[Node]) -> None:
        """Notes that the node that was added last writes to these."""
        self.written.update(root for each in targets for root in roots(each))
        self.effects.update(filter(None, [self._last_kept]))
        self.epoch += 1

    def fact(self, question: Callable[..., _T], node: Node | None, *args: Any) -> _T:
        """Asks about a real input, and keeps the program to calls that give the same answer."""
        if (question, node, args) not in self.facts:
            self.facts[question, node, args] = question(node and node.value, *args)
        answer: _T = self.facts[question, node, args]
        return answer

    def checked(self, op: Op, arguments: Mapping[str, Any]) -> CheckedCall:
        return check_call(op, mapped(dict(arguments), spec_of_node), None, None, specs_allowed=True)

    def op_outputs(self, op: Op, arguments: Mapping[str, Any]) -> list[Any]:
        """`ArgumentError` if the op does not take them. The sizes that its checks compare are guarded."""
        specs = self.checked(op, arguments).request.arguments
        if op.outputs is None:
            return []
        given = {
            name: Meta(each.shape, getattr(specs[name], "dtype", None)) if type(each) is Node else each
            for name, each in arguments.items()
        }
        return op.outputs(given)

    def op(self, op: Op, args: tuple[Any, ...], kwargs: Mapping[str, Any], like: list[Any] | None = None) -> Any:
        """A call of an op. `like` has the shape and dtype of each result, for an op that does not declare them."""
        options = {name: kwargs[name] for name in ("backend", "device_type") if kwargs.get(name) is not None}
        own = {name: each for name, each in kwargs.items() if name not in ("backend", "device_type")}
        arguments = mapped(op.bind(args, own), as_size)
        for each in op.parameters:
            if each.kind == "float" and type(arguments[each.name]) in (int, Size):
                arguments[each.name] = float(arguments[each.name])
        inputs = nodes_in(arguments)
        if not inputs or any(root.matrix for each in inputs for root in roots(each)):
            raise Refusal(f"gives {op.name} no tensor, or a packed weight")
        outputs = self.op_outputs(op, arguments) or like or []
        if len(outputs) != op.returns:
            raise Refusal(f"calls {op.name}, which does not declare its outputs")
        writes = like is None and op.mutates
        shape, dtype = outputs[0] if op.returns == 1 else ((), None)
        node = self.add("kept" if writes else "op", op.name, op, (), arguments | options, shape, dtype)
        if writes:
            self.write(nodes_in([arguments[name] for name in op.mutates]))
        if op.returns == 1:
            return node
        return tuple(self.item(node, index, *each) for index, each in enumerate(outputs)) or None

    def live(self, replacing: Mapping[Node, Node] | None = None) -> set[Node]:
        """What the outputs and the kept nodes need, were some nodes to give way to others."""
        replacing, found = replacing or {}, set()
        stack = [*nodes_in(self.outputs), *filter(None, [self._last_kept])]
        while stack:
            node = stack.pop()
            if (node := replacing.get(node, node)) not in found:
                found.add(node)
                stack += [*node.inputs(), *filter(None, [node.follows])]
        return found

    def replace(self, replacing: Mapping[Node, Node], new: list[Node], at: Node | None) -> None:
        """Gives the users of some nodes others, puts the `new` ones in front of `at`, and drops all that is dead."""
        live = self.live(replacing)
        place = self.nodes.index(at) if at else 0
        nodes = [each for each in (*self.nodes[:place], *new, *self.nodes[place:]) if each in live]
        for node in nodes:
            node.rewire(replacing)
        self.outputs = renamed(self.outputs, replacing)
        self.nodes = list(ancestors(nodes))
