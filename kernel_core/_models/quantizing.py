"""Which weights are quantized, and to how many bits. Nothing changes until every one of them is ready."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from rich.console import Console
from rich.progress import Progress
from torch import Tensor, nn

from .._errors import ArgumentError
from .._layers.packed import PackedWeight, codes_of, packed_parameter
from .._layers.replacement import Replacement
from .._quantized import quantize
from .._torch import module_tables
from .._transformers.parts import vocabulary_layers
from .holders import holders_of_weights
from .sparing import to_stay_float


@dataclass(frozen=True)
class Target:
    """One weight, and every layer that holds it, with its name there."""

    name: str
    places: list[tuple[nn.Module, str]]
    bits: int
    transposed: bool
    vocabulary: bool

    @property
    def key(self) -> str:
        return f"{self.name}.{self.places[0][1]}"

    @property
    def weight(self) -> Tensor:
        layer, name = self.places[0]
        held: Tensor = module_tables(layer)[0][name]
        return held

    def rounded(self, weight: Tensor) -> nn.Parameter:
        floats = weight.floats(lent=True) if isinstance(weight, PackedWeight) else weight
        try:
            with torch.inference_mode(False):
                codes = quantize(floats.T if self.transposed else floats.flatten(0, -2), self.bits)
        except ArgumentError as error:
            hint = f"skip=[{self.name!r}] leaves that layer out."
            raise ArgumentError(f"cannot quantize {self.name or 'the layer'}: {error}. {hint}") from None
        return packed_parameter(codes, weight.dtype, self.transposed, len(weight) if weight.ndim == 3 else 0)


def targets(
    model: nn.Module, bits: int, found: Mapping[nn.Module, Replacement], skipped: Collection[nn.Module]
) -> tuple[list[Target], dict[nn.Module, str]]:
    """The weights to quantize, and why other layers keep theirs."""
    vocabulary, reasons = vocabulary_layers(model), to_stay_float(model, found)
    chosen: list[Target] = []
    kept: dict[nn.Module, str] = {}
    for group in holders_of_weights(model, found, skipped):
        in_vocabulary = not vocabulary.isdisjoint(group.layers)
        if codes_of(group.weight) or not (group.linears or group.stacks or not vocabulary.isdisjoint(group.embeddings)):
            continue
        if reason := group.obstacle(reasons):
            kept |= {layer: f"not quantized: {reason}" for layer, _ in group.places}
            continue
        # Errors in these go straight into the logits, and they are the first to cost accuracy at 4 bits.
        sensitive = bool(group.embeddings) or in_vocabulary
        chosen.append(Target(group.name, group.places, 8 if sensitive else bits, group.transposed, sensitive))
    return chosen, kept


def prepared(chosen: list[Target], label: str) -> list[nn.Parameter]:
    """Layer by layer, so that temporaries never outgrow a part of one."""
    # Redirecting would replace the whole process's streams.
    shown = Progress(console=Console(stderr=True), redirect_stdout=False, redirect_stderr=False, disable=not chosen)
    try:
        with shown:
            steps = shown.track(chosen, description=f"Quantizing to {label}")
            return [target.rounded(target.weight) for target in steps]
    except ArgumentError as error:
        raise ArgumentError(f"kernelize: {error} Nothing was changed.") from None


def commit(chosen: list[Target], packed: list[nn.Parameter]) -> None:
    for target, weight in zip(chosen, packed, strict=True):
        # Transformers' `init_weights` draws anew whatever lacks this mark.
        if getattr(target.weight, "_is_hf_initialized", False):
            vars(weight)["_is_hf_initialized"] = True
        for layer, name in target.places:
            module_tables(layer)[0][name] = weight
