"""What a module computes for every input, from recordings of its code on inputs that have no size yet.

This tells which layers can be quantized, and what may stand for a module under `torch.compile`.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch
from torch import nn

from .._layers.replacement import Mismatch
from .._ops.op import OPS
from .._programs.graph import Node
from .._programs.lowering import lower
from .._programs.matching import Matcher
from .._programs.proxies import Handle
from .._programs.reads import Reads, Ref, Tier
from .._programs.recorder import Recorder
from .._programs.recording import run_recorded
from .._programs.sizes import Symbol
from .._torch import plain_modes, unobserved

_F = TypeVar("_F")

RANKS = (2, 3, 4)
CHILD = object()  # marks the weight of a child that is known to be a linear layer; the node has the child's name
_TRIALS = ((3, torch.float32), (2, torch.bfloat16), (4, torch.float16))  # each with its rank
_CROSSED = [(rank, dtype) for rank in RANKS for _, dtype in _TRIALS]
_PRETENDED = ("requires_grad", "device", "is_cpu", "is_cuda", "is_xpu", "is_mps", "is_meta")
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Question(Generic[_F]):
    """`form` reads a program, from its input and its result. The input may have any one of `widths`."""

    widths: Sequence[int]
    form: Callable[[Node, Node], _F | None]
    expected: str
    linears: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # the (inputs, outputs) of such children
    # Further arguments, which make the input a matrix and have as many rows: each one's dtype, if not the input's.
    beside: Mapping[str, torch.dtype | None] = field(default_factory=dict)


class _Rehearsal(Recorder):
    """The module as it would be in another dtype, with gradients.

    Given `training`, also as it would be in that mode, and without its children's hooks. Otherwise the answer must hold
    for any call of the module as it stands, so the code may not ask what a rehearsal only pretends.
    """

    def __init__(
        self, module: nn.Module, dtype: torch.dtype, training: bool | None, linears: Mapping[str, Any]
    ) -> None:
        super().__init__()
        self.dtype, self.training, self.linears = dtype, training, linears
        self.children = {id(child): name for name, child in module.named_children()}

    def input(self, value: Any, ref: Ref, given: bool) -> Node:
        learns = value.is_floating_point()
        self.reads.require(f"{ref.text}.shape == {tuple(value.shape)}", Tier.GIVEN)
        node = Node("input", ref.text, shape=tuple(value.shape), dtype=self.dtype if learns else value.dtype)
        node.device, node.requires_grad, node.value = _CPU, learns, value
        return node

    def read(self, kind: str, owner: Any, ref: Ref, *key: tuple[Any, Ref]) -> Any:
        if self.training is not None and kind == "entry" and ref.tier == Tier.HELD and key[0][0] == "training":
            return self.training
        return super().read(kind, owner, ref, *key)

    def _native_attribute(self, handle: Handle, name: str) -> Any:
        if self.training is None and handle.node and name in _PRETENDED:
            self.refuse(f"reads a tensor's {name}")
        return super()._native_attribute(handle, name)

    def _asked(self, question: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.training is None and re.search("grad|autocast|inference", question.__name__):
            self.refuse(f"calls {question.__name__}")
        return super()._asked(question, args, kwargs)

    def special(self, handle: Handle, name: str, /, *args: Any, **kwargs: Any) -> Any:
        child = self.children.get(id(handle.value)) if name == "__call__" else None
        if child is not None and child in self.linears:
            weight = Node("input", child, CHILD, shape=self.linears[child][::-1], dtype=self.dtype, device=_CPU)
            return self.op_call(OPS["linear"], Handle(self, object), (*args, self.tensor(weight)), kwargs)
        if child is None or self.training is None:
            return super().special(handle, name, *args, **kwargs)
        return handle.proxy.forward(*args, **kwargs)


def arguments_of(node: Node, op: str) -> dict[str, Any] | None:
    return node.kwargs if node.kind == "op" and node.name == op else None


def _trial(module: nn.Module, recorder: _Rehearsal, rank: int, width: int, question: Question[Any]) -> Any:
    graph = recorder.graph
    leading = [graph.sizes.new(f"size{index}", Symbol(3 + 2 * index, 2)) for index in range(rank - 1)]
    x = Node("input", "x", shape=(*leading, width), dtype=recorder.dtype, device=_CPU, requires_grad=True)
    shape = (*leading, graph.sizes.new("size_beside", Symbol(2, 1)))
    others = [
        Node("input", name, shape=shape, dtype=dtype or x.dtype, device=_CPU, requires_grad=dtype is None)
        for name, dtype in question.beside.items()
    ]

    def work() -> Any:
        own = recorder.wrap(module, Ref("module", Tier.HELD))
        return recorder.fixed(type(module)).forward(own, *map(recorder.tensor, (x, *others)))

    if refusal := run_recorded(recorder, work):
        raise Mismatch(refusal)
    if any(name.startswith("size") for name in (*graph.sizes.asked, *graph.sizes.pins)):
        raise Mismatch("its code depends on the size of its input")
    lower(Matcher(graph))
    out = graph.outputs[0]
    is_pure = not any(each.kind == "kept" for each in graph.nodes)
    return question.form(x, out) if type(out) is Node and is_pure else None


def form_of(module: nn.Module, question: Question[_F], training: bool | None = False, reads: Reads | None = None) -> _F:
    """Or `Mismatch`. All that the answer rests on goes to `reads`."""
    failures = []
    trials = [(2, dtype) for _, dtype in _TRIALS] if question.beside else _CROSSED if training is None else _TRIALS
    for width in question.widths:
        forms: list[_F | None] = []
        for rank, dtype in trials:
            with plain_modes(gradients=True), unobserved():
                recorder = _Rehearsal(module, dtype, training, question.linears)
                recorder.reads = reads or recorder.reads
                try:
                    forms.append(_trial(module, recorder, rank, width, question))
                except Mismatch as mismatch:
                    forms.append(None)
                    failures.append(str(mismatch))
                finally:
                    recorder.release()
            for guard, is_held in recorder.graph.sizes.guards.items():
                if is_held:  # the others are about the rehearsal's own input
                    recorder.reads.require(guard, Tier.HELD)
            if forms[-1] is None or forms[-1] != forms[0]:
                break
        else:
            assert forms[0] is not None
            return forms[0]
    is_refused = failures and len(failures) == len(question.widths)
    raise Mismatch(failures[-1] if is_refused else f"its code does not come down to {question.expected}")
