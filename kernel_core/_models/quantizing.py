"""Which weights are quantized, and to how many bits. Nothing changes until every one of them is ready."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from rich.console import Console
from rich.progress import Progress
from torch import Tensor, nn

from .._errors import ArgumentError
from .._layers.packed import PackedWeight, codes_of, packed_parameter
from .._layers.replacement import Replacement, is_patched
from .._quantized import quantize
from .._torch import ORDINARY_TYPES, module_tables
from .._transformers.parts import vocabulary_layers
from .linears import Linear
from .sparing import to_stay_float


@dataclass(frozen=True)
class Target:
    """One weight, and every layer that holds it."""

    name: str
    layers: list[nn.Module]
    bits: int
    transposed: bool
    vocabulary: bool

    @property
    def key(self) -> str:
        return f"{self.name}.weight"

    def rounded(self, weight: Tensor) -> nn.Parameter:
        floats = weight.floats() if isinstance(weight, PackedWeight) else weight
        try:
            with torch.inference_mode(False):
                codes = quantize(floats.T if self.transposed else floats, self.bits)
        except ArgumentError as error:
            hint = f"skip=[{self.name!r}] leaves that layer out."
            raise ArgumentError(f"cannot quantize {self.name or 'the layer'}: {error}. {hint}") from None
        return packed_parameter(codes, weight.dtype, self.transposed)


def targets(
    model: nn.Module, bits: int, found: Mapping[nn.Module, Replacement], skipped: Collection[nn.Module]
) -> tuple[list[Target], dict[nn.Module, str]]:
    """The weights to quantize, and why other linear layers keep theirs."""
    holders: dict[int, list[tuple[str, str, nn.Module]]] = defaultdict(list)
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            if not codes_of(parameter):
                holders[id(parameter)].append((path, name, module))
    vocabulary, reasons = vocabulary_layers(model), to_stay_float(model, found)
    chosen: list[Target] = []
    kept: dict[nn.Module, str] = {}
    for group in holders.values():
        layers = [module for _, name, module in group if name == "weight" and module not in skipped]
        linears = [each for module in layers if isinstance(each := found.get(module), Linear)]
        embeddings = [module for module in layers if _is_embedding(module)]
        if not linears and not any(module in vocabulary for module in embeddings):
            continue
        reason = next((reasons[module] for module in layers if module in reasons), None)
        orientations = {each.transposed for each in linears} | {False for _ in embeddings}
        if len(linears) + len(embeddings) < len(group) or len(orientations) > 1:
            names = " and ".join(f"{path}.{name}".lstrip(".") for path, name, _ in group)
            reason = f"{names} are tied, and not all of them can be"
        if reason:
            kept |= dict.fromkeys(layers, f"not quantized: {reason}")
            continue
        # Errors in these go straight into the logits, and they are the first to cost accuracy at 4 bits.
        sensitive = bool(embeddings) or any(module in vocabulary for module in layers)
        chosen.append(Target(group[0][0], layers, 8 if sensitive else bits, orientations.pop(), sensitive))
    return chosen, kept


def _is_embedding(module: nn.Module) -> bool:
    if not isinstance(module, nn.Embedding) or module.max_norm is not None or is_patched(module):
        return False
    return type(module.weight) in (*ORDINARY_TYPES, PackedWeight)


def prepared(chosen: list[Target], label: str) -> list[nn.Parameter]:
    """Layer by layer, so that temporaries never outgrow a part of one."""
    # Redirecting would replace the whole process's streams.
    shown = Progress(console=Console(stderr=True), redirect_stdout=False, redirect_stderr=False, disable=not chosen)
    try:
        with shown:
            steps = shown.track(chosen, description=f"Quantizing to {label}")
            return [target.rounded(module_tables(target.layers[0])[0]["weight"]) for target in steps]
    except ArgumentError as error:
        raise ArgumentError(f"kernelize: {error} Nothing was changed.") from None


def commit(chosen: list[Target], packed: list[nn.Parameter]) -> None:
    for target, weight in zip(chosen, packed, strict=True):
        # Transformers' `init_weights` draws anew whatever lacks this mark.
        if getattr(target.layers[0].weight, "_is_hf_initialized", False):
            vars(weight)["_is_hf_initialized"] = True
        for layer in target.layers:
            module_tables(layer)[0]["weight"] = weight
