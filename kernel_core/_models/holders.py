"""The layers that hold one weight. It is quantized or frozen for all of them, or for none."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from .._layers.packed import PackedWeight
from .._layers.replacement import Replacement, is_patched
from .._torch import ORDINARY_TYPES
from .._transformers.experts import STACKS
from .linears import Linear
from .mixtures import Experts


@dataclass(frozen=True)
class Holders:
    weight: Tensor
    name: str  # of the first module that holds it
    keys: list[str]  # of every parameter that it is
    layers: list[nn.Module]  # those that hold it as `weight`, and are not skipped
    linears: list[Linear]
    embeddings: list[nn.Module]
    stacks: list[tuple[nn.Module, str]]  # the experts that hold it and are not skipped, and under which name

    @property
    def places(self) -> list[tuple[nn.Module, str]]:
        return [*((each, "weight") for each in self.layers), *self.stacks]

    @property
    def transposed(self) -> bool:
        return any(each.transposed for each in self.linears)

    def obstacle(self, reasons: Mapping[nn.Module, str]) -> str | None:
        """Why the weight must stay as it is, given why some layers must."""
        orientations = {each.transposed for each in self.linears} | {False for _ in self.embeddings}
        if len(self.linears) + len(self.embeddings) + len(self.stacks) < len(self.keys) or len(orientations) > 1:
            return f"{' and '.join(self.keys)} are tied, and not all of them can be"
        return next((reasons[module] for module, _ in self.places if module in reasons), None)


def holders_of_weights(
    model: nn.Module, found: Mapping[nn.Module, Replacement], skipped: Collection[nn.Module]
) -> Iterator[Holders]:
    groups: dict[Tensor, list[tuple[str, str, nn.Module]]] = defaultdict(list)
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            groups[parameter].append((path, name, module))
    for weight, group in groups.items():
        keys = [f"{path}.{name}".lstrip(".") for path, name, _ in group]
        layers = [module for _, name, module in group if name == "weight" and module not in skipped]
        linears = [each for module in layers if isinstance(each := found.get(module), Linear)]
        stacks = [
            (module, name)
            for _, name, module in group
            if name in STACKS and isinstance(found.get(module), Experts) and module not in skipped
        ]
        yield Holders(weight, group[0][0], keys, layers, linears, list(filter(_is_embedding, layers)), stacks)


def _is_embedding(module: nn.Module) -> bool:
    if not isinstance(module, nn.Embedding) or module.max_norm is not None or is_patched(module):
        return False
    return type(module.weight) in (*ORDINARY_TYPES, PackedWeight)
