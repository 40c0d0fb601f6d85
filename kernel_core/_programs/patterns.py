"""The outline of a function's calls, from running it on arguments of which nothing is known.

An outline only suggests what the function's arguments might be in a program. `matching.py` proves the rest.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch

from .._ops.op import Op
from .._ops.parameters import Parameter
from .._quantized import QuantizedWeight
from . import calls
from .graph import Graph, Node, Refusal, ancestors, mapped, nodes_in
from .proxies import Handle, handle_of
from .recorder import Recorder
from .tensors import ATTRIBUTES, QUESTIONS
from .views import VIEWS

_MOST_RUNS = 400


class _Depends(BaseException):
    """The function's calls depend on the value of this parameter."""


class Wild:
    """Any number, shape or dtype. With a name, it is a parameter. A branch on one is taken both ways in turn."""

    def __init__(self, sketch: "_Sketch", name: str | None = None) -> None:
        self.sketch, self.name = sketch, name

    def _other(self, *args: Any) -> Any:
        return NotImplemented if any(map(handle_of, args)) else Wild(self.sketch)

    def _compared(self, other: Any) -> Any:
        self._inspected()
        return self._other(other)

    def _inspected(self) -> None:
        if self.name in self.sketch.choices:
            raise _Depends(self.name)

    def __bool__(self) -> bool:
        self._inspected()
        return self.sketch.decide()

    def __hash__(self) -> int:
        self._inspected()
        return id(self)

    def __iter__(self) -> Iterator["Wild"]:
        rank = next((each for each in (3, 4, 2) if not self.sketch.decide()), 1)
        return (Wild(self.sketch) for _ in range(rank))

    def __float__(self) -> float:
        return 1.0

    def __index__(self) -> int:
        return 1


for _name in "add radd sub rsub mul rmul truediv rtruediv floordiv rfloordiv mod pow neg getitem call".split():  # noqa: SIM905
    setattr(Wild, f"__{_name}__", Wild._other)
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Wild, f"__{_name}__", Wild._compared)


class BodyRecorder(Recorder):
    """For a pattern's own code, which means what it says only while nobody has patched torch."""

    def read(self, kind: str, owner: Any, ref: Any, *key: Any) -> Any:
        value = super().read(kind, owner, ref, *key)
        handle, home = handle_of(value), owner.get("__name__") if type(owner) is dict else None
        if handle and callable(handle.value) and isinstance(home, str) and home.partition(".")[0] == "torch":
            self._require_torchs(handle.value, key[0][0] if home in ("torch", "torch.nn.functional") else None)
        return value

    def bound(self, found: Any, proxy: Any, kind: type) -> Any:
        if kind is torch.Tensor and callable(found) and not isinstance(found, type):
            self._require_torchs(found, None)
        return super().bound(found, proxy, kind)

    def _require_torchs(self, function: Any, name: str | None) -> None:
        home = getattr(function, "__globals__", {}).get("__name__", "torch")
        if home.partition(".")[0] != "torch" or (
            name and name != getattr(function, "__name__", name).lstrip("_") and not name.startswith("_")
        ):
            self.refuse("calls a function of torch's that has been patched")

    def run(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The result, and the arguments as they are afterwards."""
        self.refusal = None
        given = mapped(dict(arguments), lambda each: self.argument(each) if type(each) is Node else each)
        result = self.fixed(function)(**given)
        self.finish()
        return mapped((result, given), self.operand)  # type: ignore[no-any-return]

    def argument(self, node: Node) -> Any:
        return self.tensor(node, torch.Tensor if node.dtype else QuantizedWeight)


class _Sketch(BodyRecorder):
    """Its nodes have no metadata, and all views and casts are one."""

    def __init__(self, choices: Mapping[str, Sequence[Any]]) -> None:
        super().__init__(Graph())
        self.choices = choices
        self.decisions: list[bool] = []
        self.taken = 0

    def decide(self) -> bool:
        if self.taken == len(self.decisions):
            self.decisions.append(False)
        self.taken += 1
        return self.decisions[self.taken - 1]

    def operand(self, value: Any) -> Any:
        return value if type(value) is Wild else super().operand(value)

    def _native_attribute(self, handle: Handle, name: str) -> Any:
        if handle.node and name in ATTRIBUTES:
            return Wild(self)
        return super()._native_attribute(handle, name)

    def _usual_attribute(self, handle: Handle, name: str) -> Any:
        return Wild(self) if handle.node and name == "shape" else super()._usual_attribute(handle, name)

    def torch_call(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], name: str | None = None) -> Any:
        return Wild(self) if name is None and fn.__name__ in QUESTIONS else super().torch_call(fn, args, kwargs, name)

    def add_call(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], name: str) -> Any:
        if name == "setitem_":
            return calls.Rebound([_node("pure", "filled", (args[0], _node("view", "", args[:1]), args[2]))])
        if name.endswith("_"):
            return calls.Rebound([_node("pure", name[:-1], args, kwargs)])
        if name in ("chunk", "split_with_sizes"):
            return tuple(_node("view", "", args[:1]) for _ in (range(args[1]) if name == "chunk" else args[1]))
        if name in VIEWS or name in calls.CASTS or name == "getitem":
            return _node("view", "", args[:1])
        _, args, kwargs = calls.normalised(name, fn, args, kwargs) or (fn, args, kwargs)
        return _node("pure", name, args, kwargs)

    def op_call(self, op: Op, function: Handle, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        node = _node("op", op.name, (), op.bind(*mapped((args, kwargs), self.operand)))
        items = tuple(_node("pure", "item", (node, index)) for index in range(op.returns))
        return self._tensors(node if op.returns == 1 else items)


def _node(kind: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None) -> Node:
    return Node(kind, name, None, args, kwargs or {}, dtype=torch.float32)


@dataclass(frozen=True)
class Outline:
    outputs: tuple[Node, ...]  # the results, then the arguments that were written to
    settings: Mapping[str, Any]  # the parameters that have one value in this variant
    size: int  # its calls, views aside

    def spelt(self, absent: str | None = None) -> Any:
        """Equal for outlines that differ only in that the parameter `absent` is None."""

        def spell(value: Any) -> Any:
            if type(value) is Node and value.kind != "hole":
                return value.name, mapped(value.args, spell), mapped(value.kwargs, spell)
            return getattr(value, "name", None) if getattr(value, "name", None) != absent else None

        return mapped(self.outputs, spell)


class _Search:
    """For the variants of one function: with and without each optional argument, for each choice, down each branch."""

    def __init__(self, function: Callable[..., Any], parameters: Sequence[Parameter], mutates: Sequence[str]) -> None:
        self.function, self.parameters, self.mutates, self.runs = function, parameters, mutates, 0
        plain = [each for each in parameters if not each.holds_tensors]
        choices = {each.name: (False, True) if each.kind == "bool" else each.allowed for each in plain}
        self.sketch = _Sketch({name: each for name, each in choices.items() if each})

    def _argument(self, parameter: Parameter) -> Any:
        if not parameter.holds_tensors:
            return Wild(self.sketch, parameter.name)
        return Node("hole", parameter.name, dtype=None if parameter.takes_quantized else torch.float32)

    def variants(self, settings: dict[str, Any]) -> Iterator[Outline]:
        decisions: list[bool] = []
        while self.runs < _MOST_RUNS:
            self.runs += 1
            self.sketch.decisions, self.sketch.taken = decisions, 0
            outline = None
            try:
                with suppress(Exception, Refusal):  # no call takes this way
                    outline = self._run(settings)
            except _Depends as depends:
                for value in self.sketch.choices[depends.args[0]]:
                    yield from self.variants(settings | {depends.args[0]: value})
                return
            yield from filter(None, [outline])
            while decisions and decisions[-1]:
                decisions.pop()
            if not decisions:
                return
            decisions[-1] = True

    def _run(self, settings: dict[str, Any]) -> Outline | None:
        arguments = {each.name: self._argument(each) for each in self.parameters} | settings
        result, after = self.sketch.run(self.function, arguments)
        outputs = nodes_in((result, [after[name] for name in self.mutates]))
        size = sum(each.kind in ("op", "pure") and each.name != "item" for each in ancestors(outputs))
        return Outline(tuple(outputs), settings, size) if size else None

    def all(self) -> list[Outline]:
        full = next(self.variants({}), None)
        if full is None:
            return []
        optional = []
        for name in [each.name for each in self.parameters if each.nullable]:
            without = next(self.variants({**full.settings, name: None}), None)
            if without and without.spelt() != full.spelt(name):
                optional.append(name)
        found: dict[str, Outline] = {}
        for absent in product((False, True), repeat=min(len(optional), 8)):
            for each in self.variants({name: None for name, gone in zip(optional, absent, strict=False) if gone}):
                found.setdefault(repr((each.spelt(), each.settings)), each)
        return list(found.values())


def outlines(
    function: Callable[..., Any], parameters: Sequence[Parameter], mutates: Sequence[str] = ()
) -> list[Outline]:
    if any(each.many and each.holds_tensors for each in parameters):
        return []
    return _Search(function, parameters, mutates).all()
