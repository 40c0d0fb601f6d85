"""Calls of Dynamo's graph as a program. Dynamo has run each on fake tensors, and the recorder must agree with that."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import fx

from .._ops.op import Op
from .._programs.graph import Graph, Node, Refusal, mapped
from .._programs.lowering import plugins_kernel
from .._programs.patterns import BodyRecorder
from .._programs.proxies import handle_of
from .._programs.sizes import Symbol, hint, is_unknown
from .._programs.tables import repeats
from .._programs.tensors import Shape
from .._programs.views import alias
from .._torch import is_plain_fake

_T = TypeVar("_T")


def example_of(node: fx.Node) -> Any:
    return node.meta.get("example_value")


class Symbols(dict[str, tuple[torch.SymInt, fx.Node, int | None]]):
    """Each dynamic size by name: its value, and the graph's input that is it, or that has it along a dimension.

    `numbers` are the calls that give a dynamic float, of those that a program may take for a constant.
    """

    def __init__(self, whole: fx.Graph) -> None:
        items = {each: example_of(each) for each in whole.find_nodes(op="call_method", target="item")}
        self.numbers = {n: v for n, v in items.items() if isinstance(v, torch.SymFloat) and v.node.hint is not None}
        for node in whole.find_nodes(op="placeholder"):
            value = example_of(node)
            for dim, size in enumerate(value.shape) if isinstance(value, torch.Tensor) else [(None, value)]:
                if isinstance(size, torch.SymInt) and str(size).isidentifier() and size.node.hint is not None:
                    self.setdefault(str(size), (size, node, dim))


class _CompiledGraph(Graph):
    def fact(self, question: Callable[..., _T], node: Node | None, *args: Any) -> _T:
        """Dynamo guards a tensor's metadata, and not its values."""
        return False if question is repeats else super().fact(question, node, *args)  # type: ignore[return-value]

    def op(self, op: Op, args: tuple[Any, ...], kwargs: Mapping[str, Any], like: list[Any] | None = None) -> Any:
        """Inductor does better than the reference, and than a kernel that only calls torch."""
        made = super().op(op, args, kwargs, like)
        kernel = plugins_kernel(self, next(each for each in reversed(self.nodes) if each.fn is op))
        if op.mutates or kernel is None or kernel.wraps_torch:
            raise Refusal(f"no plugin takes its {op.name}")
        return made


class Reader:
    def __init__(self, symbols: Symbols) -> None:
        self.graph, self.count, self._numbers = _CompiledGraph(), 0, symbols.numbers
        self._recorder, self._values = BodyRecorder(self.graph), dict[fx.Node, Any]()
        # Dynamo makes a size of 0 or 1 a constant, but an integer argument may be anything.
        sizes = {str(each) for _, node, _ in symbols.values() for each in getattr(example_of(node), "shape", ())}
        self._sizes = {
            name: self.graph.sizes.new(
                name, Symbol(size.node.hint, 2 if name in sizes and size.node.hint > 1 else None)
            )
            for name, (size, _, _) in symbols.items()
        }

    def read(self, call: fx.Node) -> bool:
        """If not, the graph may hold a part of the call, and is good for nothing."""
        try:
            self._values[call] = self._result(call)
        except (Refusal, Exception):
            return False
        if self.graph.sizes.pins:  # the call took a dynamic size for a constant
            return False
        self.count += 1
        return True

    def finished(self, results: Sequence[fx.Node]) -> Graph:
        """To the recorder, a view that changes nothing is its source. Autograd and the caller can tell them apart."""
        values, shown = mapped([self._values[each] for each in results], self._escaped), dict[Node, Any]()

        def apart(value: Any, example: Any) -> Any:
            if type(value) in (tuple, list):
                return type(value)(map(apart, value, example))
            if type(value) is not Node:
                return value
            first = shown.setdefault(value, value.value if value.kind == "input" else example)
            return value if first is example else alias(self.graph, value)

        self.graph.outputs = (apart(values, list(map(example_of, results))), [])
        return self.graph

    def _escaped(self, value: Any) -> Any:
        return tuple(value) if type(value) is Shape else self._recorder.operand(value)

    def _result(self, call: fx.Node) -> Any:
        example = example_of(call)
        if call in self._numbers:  # Dynamo passes it in a tensor
            return example.node.hint
        args, kwargs = _plain(fx.node.map_arg((call.args, call.kwargs), self._value))
        if call.op == "call_method":
            result = getattr(args[0], str(call.target))(*args[1:], **kwargs)
        elif getattr(call.target, "__module__", None) in ("_operator", "builtins", "math"):
            result = call.target(*args, **kwargs)  # type: ignore[operator]
        else:
            result = self._recorder.fixed(call.target)(*args, **kwargs)
        self._recorder.finish()
        if "example_value" in call.meta:
            self._agree(result, example)
        return result

    def _value(self, node: fx.Node) -> Any:
        if node not in self._values:
            self._values[node] = self._given(node, node.meta["example_value"])
        return self._values[node]

    def _given(self, node: fx.Node, example: Any) -> Any:
        if isinstance(example, torch.SymInt):
            return self._size(example)
        if node in self._numbers:
            return example.node.hint
        if not is_plain_fake(example):
            raise Refusal("gets neither a plain tensor nor a size")
        shape, learns = tuple(map(self._size, example.shape)), self.graph.gradients and example.requires_grad
        made = Node("input", node.name, node, (), {}, shape, example.dtype, example.device, learns, value=example)
        return self._recorder.tensor(made)

    def _size(self, size: int | torch.SymInt) -> Any:
        """`NameError` for one that depends on a tensor's values."""
        return eval(str(size), {"__builtins__": {}}, self._sizes) if isinstance(size, torch.SymInt) else size

    def _agree(self, result: Any, example: Any) -> None:
        """They differ where the graph has changed a mode, such as autocast."""
        if isinstance(example, (tuple, list)):
            for pair in zip(result, example, strict=True):
                self._agree(*pair)
        elif isinstance(example, torch.Tensor):
            handle = handle_of(result)
            if handle is None or (node := handle.node) is None or not is_plain_fake(example):
                raise Refusal("gives no plain tensor")
            shape = tuple(map(self._size, example.shape))
            is_wrong = self.graph.gradients and node.requires_grad != example.requires_grad
            if is_wrong or (node.dtype, node.device) != (example.dtype, example.device):
                raise Refusal("gives another kind of tensor")
            if list(map(hint, shape)) != list(map(hint, node.shape)):
                raise Refusal("gives another shape")
            if any(map(is_unknown, node.shape)):  # the recorder has no rule for the function
                node.shape = shape


def _plain(value: Any) -> Any:
    """Without the containers of `torch.fx`."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list) or type(value) is tuple:
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    return value
