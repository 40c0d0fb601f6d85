"""Matched programs back into Dynamo's graph, in the place of the calls that they came from."""

import operator
from collections.abc import Sequence
from typing import Any

from torch import fx

from .._calling.compiled import compiled_op
from .._calling.torch_op import flattened
from .._ops.op import Op
from .._programs.graph import Graph, Node, mapped
from .._programs.sizes import Size, text
from .._programs.views import as_call
from .._torch import METHODS
from .reading import Symbols
from .stretches import Stretch


def rewrite(module: fx.GraphModule, stretches: Sequence[Stretch], symbols: Symbols) -> None:
    """Also has Dynamo guard all that the programs assume: it guards whatever is asked of its own sizes and floats."""
    whole, replacing = module.graph, dict[fx.Node, Any]()
    for number in symbols.numbers.values():
        float(number)

    def current(value: Any) -> Any:
        return fx.node.map_arg(value, lambda each: replacing.get(each, each))

    for calls, results, graph in stretches:
        with whole.inserting_before(calls[-1].next):
            replacing |= zip(results, _Writer(whole, graph, symbols, replacing).outputs(), strict=True)
        values = {name: size for name, (size, _, _) in symbols.items()}
        if not all(eval(guard, {}, values) for guard in graph.sizes.guards):
            raise AssertionError("a program's guards do not hold for the sizes that it was recorded with")
    old = dict.fromkeys(call for each in stretches for call in each.calls)
    for node in whole.nodes:
        if node not in old:
            node.args, node.kwargs = current(node.args), current(node.kwargs)
    for node in reversed(old):
        whole.erase_node(node)
    module.recompile()


class _Writer:
    def __init__(self, whole: fx.Graph, graph: Graph, symbols: Symbols, earlier: dict[fx.Node, Any]) -> None:
        self._whole, self._graph, self._symbols, self._earlier = whole, graph, symbols, earlier
        self._written: dict[Node, Any] = {}

    def outputs(self) -> Any:
        for node in self._graph.nodes:
            self._value(node)
        return mapped(self._graph.outputs[0], self._value)

    def _value(self, value: Any) -> Any:
        if type(value) is Size:
            size = eval(text(value), {}, self)  # type: ignore[arg-type]
            return size.node if isinstance(size, fx.Proxy) else size
        if type(value) is not Node:
            return value
        if value.kind == "input":
            return self._earlier.get(value.fn, value.fn)
        if value not in self._written:
            self._written[value] = self._write(value)
        return self._written[value]

    def __getitem__(self, name: str) -> fx.Proxy:
        """The size of that name, on which arithmetic adds to the graph."""
        _, node, dim = self._symbols[name]
        size = node if dim is None else self._whole.call_method("size", (node, dim))
        return fx.Proxy(size, fx.proxy.GraphAppendingTracer(self._whole))

    def _write(self, node: Node) -> fx.Node:
        if isinstance(node.fn, Op):
            arguments = mapped(node.kwargs, self._value)
            for name, dtype in self._graph.checked(node.fn, node.kwargs).casts.items():  # autocast's
                arguments[name] = self._whole.call_method("to", (arguments[name], dtype))
            torch_op = compiled_op(node.fn).torch_op
            opaque = torch_op.opaque if self._graph.gradients else torch_op.inference
            return self._whole.call_function(opaque, tuple(flattened(node.fn, arguments)))
        function, args = as_call(self._graph, node) if node.kind == "view" else (node.fn, node.args)
        args, kwargs = mapped((args, node.kwargs), self._value)
        if getattr(function, "__objclass__", None) is METHODS:
            return self._whole.call_method(function.__name__, args, kwargs)
        return self._whole.call_function(operator.getitem if node.name == "item" else function, args, kwargs)
