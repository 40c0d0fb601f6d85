"""Gated MLPs: `down(act(gate(x)) * up(x))`, with `gate` and `up` as two layers or as the halves of one."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import permutations
from typing import Any, get_args

from torch import Tensor, nn

from .. import ops
from .._layers.packed import frozen_floats_of
from .._layers.replacement import Mismatch, Recipe, Replacement, is_patched
from .._ops.builtin.activations import Activation as Activation
from .._torch import GLOBAL_HOOK_TABLES, ORDINARY_TYPES, hook_tables
from ..stored import stored
from .linears import Linear
from .probes import WIDTH, agree, noise, random_linear, rows_of_every_size, same_gradients, same_in_training, stand_in

_ACTIVATIONS = get_args(Activation)


@stored
@dataclass(frozen=True)
class MLPForm:
    """Names of children. Where `gate` and `up` are one layer, `gate_first` tells its halves apart."""

    gate: str
    up: str
    down: str
    gate_first: bool = True
    activation: Activation = "silu"
    trains: bool = True


@stored
class GatedMLP(Replacement):
    """The projections are called as modules, so their hooks and any adapter that takes their place still run."""

    kind = "gated MLP"

    def __init__(self, module: nn.Module, form: MLPForm) -> None:
        super().__init__(module)
        self.form = form
        # The activation and any dropout: what the op stands for.
        held = [*module.named_children(), *vars(module).items()]
        self.bypassed = [
            (name, value)
            for name, value in held
            if callable(value) and not isinstance(value, Replacement) and name not in (form.gate, form.up, form.down)
        ]

    def intact(self) -> bool:
        """Whether what the op stands for is still what was probed, and nobody listens to it."""
        for name, part in self.bypassed:
            if getattr(self.module, name, None) is not part:
                return False
            if isinstance(part, nn.Module):
                listened_to = any(len(table) for table in (*hook_tables(part), *GLOBAL_HOOK_TABLES))
                if listened_to or is_patched(part) or (part.training and vars(part).get("p")):
                    return False
        return True

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        module, form = self.module, self.form
        if len(args) != 1 or kwargs or type(x := args[0]) not in ORDINARY_TYPES or x.is_nested:
            return self.own(*args, **kwargs)
        if (module.training and not form.trains) or not self.intact():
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
        return f"gated_activation, {self.form.activation}"


def recognise_mlp(module: nn.Module, found: Mapping[nn.Module, Replacement]) -> Recipe | None:
    linears = {name: found[child] for name, child in module.named_children() if child in found}
    features = {name: each.features() for name, each in linears.items() if isinstance(each, Linear)}
    forms = list(_wirings(features))
    others = [child for name, child in module.named_children() if name not in features]
    if not forms or isinstance(module, (nn.ModuleList, nn.ModuleDict)):
        return None
    if any(True for each in others for _ in each.parameters()) or any(True for _ in module.parameters(recurse=False)):
        raise Mismatch("it has the projections of a gated MLP, and other parameters too")

    x = rows_of_every_size(2, 4, WIDTH, sizes=(0.1, 1.0, 2.0, 1000.0))
    failure = None
    for wiring in forms:
        substitutes: dict[nn.Module, nn.Module] = {}
        for name, (inputs, outputs) in features.items():
            sizes = (inputs, WIDTH) if name == wiring.down else (WIDTH, outputs)
            substitutes[getattr(module, name)] = random_linear(*sizes, bias=True)
        double = stand_in(module, substitutes)
        try:
            expected = double(x)
        except RuntimeError as error:  # the shapes of another wiring
            failure = error
            continue
        failure = None
        for activation in _ACTIVATIONS:
            candidate = GatedMLP(double, replace(wiring, activation=activation))
            if agree(candidate.run(x), expected):
                if not same_gradients(candidate, noise(2, 3, WIDTH)):
                    raise Mismatch("its gradients differ from those of a gated MLP")
                return partial(GatedMLP, form=replace(candidate.form, trains=same_in_training(candidate, x)))
    raise Mismatch(f"its output differs from a gated MLP's with {', '.join(_ACTIVATIONS)}") from failure


def _wirings(features: dict[str, tuple[int, int]]) -> Iterator[MLPForm]:
    """The roles that the layers' (inputs, outputs) allow."""
    if len(features) == 3:
        for gate, up, down in permutations(features):
            if features[gate] == features[up] and features[gate][1] == features[down][0]:
                yield MLPForm(gate, up, down)
    if len(features) == 2:
        for both, down in permutations(features):
            if features[both][1] == 2 * features[down][0] and features[both][0] == features[down][1]:
                yield MLPForm(both, both, down, gate_first=True)
                yield MLPForm(both, both, down, gate_first=False)
