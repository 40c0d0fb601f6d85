"""Which weights are quantized, and to how many bits. Nothing changes until every one of them is ready."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn

from .._errors import ArgumentError
from .._quantized import quantize
from .._torch import ORDINARY_TYPES
from .linears import Linear
from .packed import PackedWeight, attach
from .replacement import Replacement, is_patched

BITS = {"int8": 8, "int4": 4}


@dataclass(frozen=True)
class Target:
    """One weight, and every layer that holds it."""

    name: str
    layers: list[nn.Module]
    bits: int
    transposed: bool


def targets(
    model: nn.Module, bits: int, found: Mapping[nn.Module, Replacement], skipped: Collection[nn.Module]
) -> tuple[list[Target], dict[nn.Module, str]]:
    """The weights to quantize, and why other linear layers keep theirs."""
    holders: dict[int, list[tuple[str, str, nn.Module]]] = defaultdict(list)
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            holders[id(parameter)].append((path, name, module))
    vocabulary = _vocabulary_layers(model)
    chosen: list[Target] = []
    kept: dict[nn.Module, str] = {}
    for group in holders.values():
        layers = [module for _, name, module in group if name == "weight" and module not in skipped]
        linears = [each for module in layers if isinstance(each := found.get(module), Linear)]
        embeddings = [module for module in layers if _is_embedding(module)]
        if not linears and not any(module in vocabulary for module in embeddings):
            continue
        orientations = {each.transposed for each in linears} | {False for _ in embeddings}
        if len(linears) + len(embeddings) < len(group) or len(orientations) > 1:
            names = " and ".join(f"{path}.{name}".lstrip(".") for path, name, _ in group)
            kept |= dict.fromkeys(layers, f"not quantized: {names} are tied, and not all of them can be")
            continue
        # Errors in these go straight into the logits, and they are the first to cost accuracy at 4 bits.
        sensitive = embeddings or any(module in vocabulary for module in layers)
        chosen.append(Target(group[0][0], layers, 8 if sensitive else bits, orientations.pop()))
    return chosen, kept


def _is_embedding(module: nn.Module) -> bool:
    plain = isinstance(module, nn.Embedding) and module.max_norm is None and type(module.weight) in ORDINARY_TYPES
    return plain and not is_patched(module)


def _vocabulary_layers(model: nn.Module) -> set[nn.Module]:
    """The token embeddings and output heads that Transformers' models declare."""
    layers = set()
    for module in model.modules():
        for getter in ("get_input_embeddings", "get_output_embeddings"):
            try:
                layer = getattr(module, getter)() if hasattr(type(module), getter) else None
            except (NotImplementedError, AttributeError):
                continue
            if isinstance(layer, nn.Module):
                layers.add(layer)
    return layers


def prepared(chosen: list[Target], label: str) -> list[PackedWeight]:
    """Layer by layer, so that temporaries never outgrow a part of one."""
    packed = []
    for target in track(chosen, f"Quantizing to {label}", console=Console(stderr=True), disable=not chosen):
        weight = target.layers[0].weight
        assert isinstance(weight, Tensor)
        try:
            with torch.inference_mode(False):
                quantized = quantize(weight.T if target.transposed else weight, target.bits)
        except ArgumentError as error:
            hint = f"Nothing was changed; skip=[{target.name!r}] leaves that layer out."
            raise ArgumentError(f"kernelize: cannot quantize {target.name or 'the layer'}: {error}. {hint}") from None
        packed.append(PackedWeight(quantized, weight.dtype, target.transposed))
    return packed


def commit(chosen: list[Target], packed: list[PackedWeight]) -> None:
    for target, weight in zip(chosen, packed, strict=True):
        attach(weight, target.layers[0], target.layers[1:])
