"""Gated MLPs: `down(act(gate(x)) * up(x))`, with `gate` and `up` as two layers or as the halves of one."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import permutations
from typing import Any

from torch import Tensor, nn

from .. import ops
from .._layers.packed import frozen_floats_of
from .._layers.replacement import Mismatch, Recipe, Replacement, replacements_on
from .._ops.builtin.activations import Activation as Activation
from .._programs.graph import Node
from .._torch import ORDINARY_TYPES, module_tables
from ..stored import stored
from .forms import CHILD, RANKS, Question, arguments_of, form_of
from .linears import Linear
from .replayed import Formed


@stored
@dataclass(frozen=True)
class MLPForm:
    """Names of children. Where `gate` and `up` are one layer, `gate_first` tells its halves apart."""

    gate: str
    up: str
    down: str
    gate_first: bool = True
    activation: Activation = "silu"


@stored
class GatedMLP(Formed):
    """The projections are called as modules, so their hooks and any adapter that takes their place still run."""

    kind = "gated MLP"

    def question(self) -> Question[MLPForm]:
        """An adapter has the sizes of the layer that it wraps."""
        features: dict[str, tuple[int, int]] = {}
        for name, child in self.module.named_children():
            for each in (each for module in child.modules() for each in replacements_on(module)):
                if isinstance(each, Linear) and module_tables(each.module)[0].get("weight") is not None:
                    features.setdefault(name, each.features())
        return _question(features)

    def traced(self, /, *args: Any, **kwargs: Any) -> Any:
        module, form = self.module, self.traced_form()
        if len(args) != 1 or kwargs or type(x := args[0]) not in ORDINARY_TYPES or x.is_nested or x.ndim not in RANKS:
            return self.own(*args, **kwargs)
        if form is None:
            return self.own(x)
        gate: Tensor = getattr(module, form.gate)(x)
        if form.up != form.gate:
            up = getattr(module, form.up)(x)
        else:
            gate, up = gate.chunk(2, -1)[:: 1 if form.gate_first else -1]
        down = getattr(module, form.down)
        inner = ops.gated_activation(gate, up, form.activation)
        # A half-precision T5 keeps its last projection in float32.
        weight: Any = getattr(down, "weight", None)
        if (floats := frozen_floats_of(weight, False)) is not None:
            weight = floats
        if type(weight) in ORDINARY_TYPES and weight.is_floating_point() and weight.itemsize > inner.itemsize:
            inner = inner.to(weight.dtype)
        return down(inner)

    def describe(self) -> str:
        return f"gated_activation, {self.present().activation}"


def recognise_mlp(module: nn.Module, found: Mapping[nn.Module, Replacement]) -> Recipe | None:
    linears = {name: found[child] for name, child in module.named_children() if child in found}
    features = {name: each.features() for name, each in linears.items() if isinstance(each, Linear)}
    question = _question(features)
    others = [child for name, child in module.named_children() if name not in features]
    if not question.widths or isinstance(module, (nn.ModuleList, nn.ModuleDict)):
        return None
    if any(True for each in others for _ in each.parameters()) or any(True for _ in module.parameters(recurse=False)):
        raise Mismatch("it has the projections of a gated MLP, and other parameters too")
    form_of(module, question)
    return GatedMLP


def _question(features: dict[str, tuple[int, int]]) -> Question[MLPForm]:
    return Question(list(dict.fromkeys(_input_widths(features))), _form, "a gated MLP", features)


def _form(x: Node, out: Node) -> MLPForm | None:
    down = arguments_of(out, "linear")
    gated = down and arguments_of(down["x"], "gated_activation")
    if not down or not gated:
        return None
    gate, up = gated["gate"], gated["up"]
    are_halves = gate.name == up.name == "narrow" and gate.args[0] is up.args[0]
    if are_halves:
        starts = {each.args[1:] for each in (gate, up)}
        last, width = gate.ndim - 1, gate.shape[-1]
        if starts != {(last, 0, 1), (last, width, 1)} or gate.args[0].shape[-1] != 2 * width:
            return None
    first, second = (arguments_of(each.args[0] if are_halves else each, "linear") for each in (gate, up))
    if not first or not second or first["x"] is not x or second["x"] is not x:
        return None
    names = [each["weight"].name for each in (first, second, down)]
    if len(set(names)) != 3 - are_halves or not all(each["weight"].fn is CHILD for each in (first, second, down)):
        return None
    return MLPForm(names[0], names[1], names[2], not are_halves or gate.args[2] == 0, gated["activation"])


def _input_widths(features: dict[str, tuple[int, int]]) -> Iterator[int]:
    """That the layers' (inputs, outputs) would allow in a gated MLP."""
    for *first, down in permutations(features.values()) if len(features) in (2, 3) else ():
        if (
            first[0] == first[-1]
            and first[0][1] * len(first) == 2 * down[0]
            and (len(first) == 2 or first[0][0] == down[1])
        ):
            yield first[0][0]
