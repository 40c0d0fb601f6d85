"""What a module computes for every input, from recordings of its code on inputs that have no size yet.

This tells which layers can be quantized, and what may stand for a module under `torch.compile`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import nn

from .._layers.replacement import Mismatch
from .._ops.op import OPS
from .._programs.graph import Node
from .._programs.lowering import lower
from .._programs.matching import Matcher
from .._programs.proxies import Handle
from .._programs.reads import Ref, Tier
from .._programs.recorder import Recorder
from .._programs.recording import run_recorded
from .._programs.sizes import Symbol
from .._torch import plain_modes, without_function_modes

_F = TypeVar("_F")

RANKS = (2, 3, 4)
CHILD = object()  # marks the weight of a child that is known to be a linear layer; the node has the child's name
# (rank, dtype, training). All but the last must agree.
_TRIALS = ((3, torch.float32, False), (2, torch.bfloat16, False), (4, torch.float16, False), (3, torch.float32, True))
_CPU = torch.device("cpu")


class _Rehearsal(Recorder):
    """The module as it would be in another dtype and mode, with gradients, and without its children's hooks."""

    def __init__(self, module: nn.Module, dtype: torch.dtype, training: bool, linears: Mapping[str, Any]) -> None:
        super().__init__()
        self.dtype, self.training, self.linears = dtype, training, linears
        self.children = {id(child): name for name, child in module.named_children()}
        self.settings: set[str] = set()

    def input(self, value: Any, ref: Ref, given: bool) -> Node:
        learns = value.is_floating_point()
        node = Node("input", ref.text, shape=tuple(value.shape), dtype=self.dtype if learns else value.dtype)
        node.device, node.requires_grad, node.value = _CPU, learns, value
        return node

    def read(self, kind: str, owner: Any, ref: Ref, *key: tuple[Any, Ref]) -> Any:
        if kind == "entry" and ref.tier == Tier.HELD:
            name = key[0][0]
            if name == "training":
                return self.training
            if isinstance(owner.get(name), (int, float, str, type(None))) or callable(owner.get(name)):
                self.settings.add(name)
        return super().read(kind, owner, ref, *key)

    def special(self, handle: Handle, name: str, /, *args: Any, **kwargs: Any) -> Any:
        child = self.children.get(id(handle.value)) if name == "__call__" else None
        if child is None:
            return super().special(handle, name, *args, **kwargs)
        if child not in self.linears:
            return handle.proxy.forward(*args, **kwargs)
        weight = Node("input", child, CHILD, shape=self.linears[child][::-1], dtype=self.dtype, device=_CPU)
        return self.op_call(OPS["linear"], Handle(self, object), (*args, self.tensor(weight)), kwargs)


@dataclass(frozen=True)
class Found(Generic[_F]):
    form: _F
    trains: bool  # it is the same in training
    settings: frozenset[str]  # the attributes that the code read


def arguments_of(node: Node, op: str) -> dict[str, Any] | None:
    return node.kwargs if node.kind == "op" and node.name == op else None


def _trial(module: nn.Module, recorder: _Rehearsal, rank: int, width: int, form: Callable[[Node, Node], Any]) -> Any:
    graph = recorder.graph
    leading = [graph.sizes.new(f"size{index}", Symbol(3 + 2 * index, 2)) for index in range(rank - 1)]
    x = Node("input", "x", shape=(*leading, width), dtype=recorder.dtype, device=_CPU, requires_grad=True)

    def work() -> Any:
        own = recorder.wrap(module, Ref("module", Tier.HELD))
        return recorder.fixed(type(module).forward)(own, recorder.tensor(x))

    if refusal := run_recorded(recorder, work):
        raise Mismatch(refusal)
    if any(name.startswith("size") for name in (*graph.sizes.asked, *graph.sizes.pins)):
        raise Mismatch("its code depends on the size of its input")
    lower(Matcher(graph))
    out = graph.outputs[0]
    return form(x, out) if type(out) is Node and not any(each.kind == "kept" for each in graph.nodes) else None


def form_of(
    module: nn.Module,
    widths: Sequence[int],
    form: Callable[[Node, Node], _F | None],
    expected: str,
    linears: Mapping[str, tuple[int, int]] | None = None,
) -> Found[_F]:
    """`form` reads a program, from its input and its result. The input may have any one of `widths`."""
    failures = []
    for width in widths:
        forms: list[_F | None] = []
        settings: set[str] = set()
        for rank, dtype, training in _TRIALS:
            with plain_modes(gradients=True), without_function_modes():
                recorder = _Rehearsal(module, dtype, training, linears or {})
                try:
                    forms.append(_trial(module, recorder, rank, width, form))
                except Mismatch as mismatch:
                    forms.append(None)
                    failures.append(str(mismatch))
                finally:
                    recorder.release()
            settings |= recorder.settings
            if not training and (forms[-1] is None or forms[-1] != forms[0]):
                break
        else:
            assert forms[0] is not None
            return Found(forms[0], forms[-1] == forms[0], frozenset(settings - {"forward"}))
    raise Mismatch(failures[-1] if len(failures) == len(widths) else f"its code does not come down to {expected}")
