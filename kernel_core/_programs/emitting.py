"""A recording as Python: `bind` checks a module once, and gives the function that checks each call and runs it."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from .._calling.dispatch import dispatch
from .._errors import ArgumentError
from .._ops.op import Op
from .._torch import METHODS
from .graph import Graph, Node
from .reads import Reads, Ref, Tier
from .sizes import Size, identical, text
from .views import as_call, is_whole, layout_of
from .watch import Watch

REFUSED: Any = object()
CLASS = object()  # in a dict that stands for an object that the code made and kept, the key of its class
# What reading another object, or torch given a bad input, may raise. Others are a hook's or a signal handler's.
MISFITS = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError, ArgumentError)
_FILE = "<kernel_core program>"


def _made(kind: type, attributes: dict[str, Any]) -> Any:
    made: Any = object.__new__(kind)
    object.__getattribute__(made, "__dict__").update(attributes)
    return made


class _Writer:
    def __init__(self, graph: Graph, reads: Reads) -> None:
        self.graph, self.reads = graph, reads
        self.names: dict[Node, str] = {}
        self.steps: list[tuple[str, Node, list[Node]]] = []  # each statement, its node, and the nodes that it reads
        self._used: list[Node] = []

    def spell(self, value: Any) -> str:
        kind = type(value)
        if kind is Node:
            self._used.append(value)
            return self.name(value)
        if kind is Size:
            return f"({text(value)})"
        if kind is Ref:
            return str(value.text)
        if kind in (tuple, list):
            return ("({})" if kind is tuple else "[{}]").format("".join(f"{self.spell(each)}, " for each in value))
        if kind is dict and CLASS in value:
            return self.call(_made, value[CLASS], {key: each for key, each in value.items() if key is not CLASS})
        if kind is dict:
            return "{" + ", ".join(f"{self.spell(key)}: {self.spell(each)}" for key, each in value.items()) + "}"
        if kind is slice:
            return self.call(slice, value.start, value.stop, value.step)
        return self.reads.constant(value).text

    def call(self, fn: Any, /, *args: Any, **kwargs: Any) -> str:
        parts = [*map(self.spell, args), *(f"{name}={self.spell(each)}" for name, each in kwargs.items())]
        return f"{self.reads.constant(fn).text}({', '.join(parts)})"

    def name(self, node: Node) -> str:
        """Its variable. A view is made only when a call needs it, so that a chain of them may become one."""
        if node.kind == "input":
            return node.name
        if node not in self.names:
            outer, self._used = self._used, []
            expression = self._expression(node)
            self.names[node] = node.variable or f"t{len(self.names)}"
            self.steps.append((f"{self.names[node]} = {expression}", node, self._used))
            self._used = outer
        return self.names[node]

    def _expression(self, node: Node) -> str:
        if node.kind == "view":
            function, args = as_call(self.graph, node)
            return self._strided(node) or self.call(function, *args)
        if isinstance(node.fn, Op):
            return self._op(node.fn, node.kwargs)
        if node.name == "item":
            return f"{self.spell(node.args[0])}[{node.args[1]}]"
        if node.name == "filled":
            room, part, value = node.args
            return f"({self.call(METHODS.copy_, part, value)}, {self.spell(room)})[1]"
        if node.name == "after":
            self.spell(node.args[1])
            return self.spell(node.args[0])
        return self.call(node.fn, *node.args, **node.kwargs)

    def _op(self, op: Op, arguments: dict[str, Any]) -> str:
        """As a user would call it, so that a kernel that leaves options out is called directly."""
        given = [
            each
            for each in op.parameters
            if type(value := arguments[each.name]) in (Node, Size) or value != each.default
        ]
        positional = [each for each in op.parameters if not each.keyword_only]
        count = max((place + 1 for place, each in enumerate(positional) if each in given), default=0)
        named = {each.name: arguments[each.name] for each in given if each.keyword_only}
        named |= {name: arguments[name] for name in ("backend", "device_type") if name in arguments}
        return self.call(dispatch, op, tuple(arguments[each.name] for each in positional[:count]), named)

    def _is_dense(self, base: Node) -> bool:
        if base.kind == "input":
            return not base.matrix and self.graph.fact(METHODS.is_contiguous, base)
        return base.kind == "op" or (base.name == "item" and base.args[0].kind == "op")

    def _strided(self, node: Node) -> str | None:
        layout = layout_of(node)
        base = layout.base
        if self.graph.written or node.requires_grad or base.kind == "view":
            return None
        chain = [node]
        while chain[-1].args[0] is not base:
            chain.append(chain[-1].args[0])
        whole = is_whole(node, layout)
        copies = any(each.name == "contiguous" and not is_whole(each, layout_of(each)) for each in chain)
        if copies or (len(chain) == 1 and node.name not in ("contiguous", "narrow")) or not self._is_dense(base):
            return None
        # An op's result is contiguous by its contract, and this costs next to nothing if the kernel kept to that.
        source = self.spell(base) + ".contiguous()" * (base.kind != "input")
        if whole and base.kind != "input" and node.ndim == base.ndim and all(map(identical, node.shape, base.shape)):
            return source
        place = [self.spell(node.shape), self.spell(layout.strides)]
        if identical(layout.offset, 0):
            return f"{source}.as_strided({', '.join(place)})"
        return (
            f"(whole := {source}).as_strided({', '.join(place)}, whole.storage_offset() + {self.spell(layout.offset)})"
        )

    def body(self) -> tuple[list[tuple[str, Node | None]], str]:
        for node in self.graph.nodes:
            if node.kind != "view" or self.graph.written:
                self.name(node)
        result, writes = self.graph.outputs
        ending = [self.call(*each) for each in writes]
        ending.append(f"return ({self.spell(result)},)")
        last = {each: index for index, (_, node, used) in enumerate(self.steps) for each in (node, *used)}
        dying = defaultdict(list)
        for node, index in last.items():
            if node.kind != "input" and node not in self._used:
                dying[index].append(self.names[node])
        lines: list[tuple[str, Node | None]] = []
        for index, (statement, node, _) in enumerate(self.steps):
            lines.append((statement + (f"; del {', '.join(dying[index])}" if dying[index] else ""), node))
        return lines, "\n".join(ending)


def emit(graph: Graph, reads: Reads, inputs: list[Node], *, refused: bool) -> Callable[..., Any]:
    """`bind(watch, module)` gives `run` or None. `run(args, kwargs)` gives `(result,)`, REFUSED, or None if the call is
    not of the recorded kind."""
    writer = _Writer(graph, reads)
    lines, ending = ([], "return REFUSED") if refused else writer.body()
    for guard, is_held in graph.sizes.guards.items():
        # A counter that the code keeps, say, would make each call another refusal.
        if not (refused and is_held and guard in graph.sizes.incidental):
            reads.require(guard, Tier.HELD if is_held else Tier.GIVEN)
    for (test, node, args), answer in graph.facts.items():
        asked = writer.call(test, node and Ref(node.name, Tier.GIVEN), *args)
        reads.require(f"{asked} == {writer.spell(answer)}", Tier.GIVEN)
    # A tensor can grow in place only while no variable holds it.
    live = set(inputs) if refused else graph.live()
    spared = [each.name for each in inputs if each.place and each not in live]
    spared = [name for name in spared if any(line.startswith(f"{name} = ") for line in reads.lines[Tier.GIVEN])]

    def block(statements: Any, depth: int) -> list[str]:
        return ["    " * depth + each for each in statements] or ["    " * depth + "pass"]

    source = [
        "def bind(watch, module):",
        *block(reads.lines[Tier.HELD], 1),
        "    def run(args, kwargs):",
        "        try:",
        *block(reads.lines[Tier.GIVEN], 3),
        "        except MISFITS:",
        "            return",
        *block([f"del {', '.join(spared)}"] * bool(spared), 2),
        "        try:",
    ]
    first = len(source) + 1
    source += [
        *block([statement for statement, _ in lines], 3),
        "        except MISFITS as error:",
        "            if is_final(error): raise",
        "            return REFUSED",
        *block(ending.splitlines(), 2),
        "    return run",
    ]
    nodes = {first + index: node for index, (_, node) in enumerate(lines) if node}
    kernels = frozenset(line for line, node in nodes.items() if isinstance(node.fn, Op))
    undoable = min((line for line, node in nodes.items() if node in graph.effects), default=len(source))

    def is_final(error: Exception) -> bool:
        """Otherwise the module's own code runs, to raise its own error. A kernel's is never hidden."""
        trace: Any = error.__traceback__
        is_bad_input = isinstance(error, ArgumentError) if trace.tb_lineno in kernels else trace.tb_next is None
        return bool(trace.tb_lineno > undoable or not is_bad_input)

    names: dict[str, Any] = reads.names | dict(REFUSED=REFUSED, MISFITS=MISFITS, is_final=is_final)
    exec(compile("\n".join(source), _FILE, "exec"), names)
    return names["bind"]  # type: ignore[no-any-return]


def bound_to(module: object, bind: Callable[..., Any], watch: Watch) -> Callable[..., Any] | None:
    """The `run` of what `emit` gave, or None if the module is not built as the recorded one was."""
    try:
        return bind(watch, module)  # type: ignore[no-any-return]
    except MISFITS:
        return None
