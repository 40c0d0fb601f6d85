"""The layers that stay as they are unasked: those that must learn, routers, and a head that outliers would spoil."""

from collections.abc import Iterator, Mapping
from statistics import fmean

from torch import Tensor, nn

from .._layers.packed import codes_of, is_frozen
from .._layers.replacement import RECORD, Record, Replacement
from .._transformers.experts import STACKS
from .._transformers.parts import adapters, declared_layers, task_heads, vocabulary_layers
from .._transformers.recognition import is_pretrained
from .linears import Linear
from .mixtures import Experts, routers
from .norms import Norm, NormForm

Found = Mapping[nn.Module, Replacement]

# docs/quantized-models.md has the measurements behind these two.
_MOST_SPREAD = 8.0  # the largest input that a feature can reach, over the median feature's
_MOST_NOISE = 0.15  # the deviation of a logit's rounding error, at that largest input


def to_stay_float(model: nn.Module, found: Found) -> dict[nn.Module, str]:
    return {
        **dict.fromkeys(_heads_with_outliers(model, found), "its input has outliers, which would reach the logits"),
        **dict.fromkeys(routers(model, found), "it is a router, and rounding would change which experts it picks"),
        **to_keep_learning(model, found),
    }


def to_keep_learning(model: nn.Module, found: Found) -> dict[nn.Module, str]:
    return {
        **dict.fromkeys(_left_unfrozen(model, found), "it is set to learn, in a model that is mostly frozen"),
        **dict.fromkeys(task_heads(model), "it is a task head, which may have to learn"),
        **dict.fromkeys(adapters(model), "it is part of an adapter"),
    }


def _left_unfrozen(model: nn.Module, found: Found) -> list[nn.Module]:
    """An adapter of the user's own making, say."""
    weights = {module: module.weight for module, each in found.items() if isinstance(each, Linear)}
    weights |= {module: _learning_first(module) for module, each in found.items() if isinstance(each, Experts)}
    sizes = {module: each.numel() for module, each in weights.items() if isinstance(each, Tensor)}
    floats = {module for module in sizes if not codes_of(weights[module]) and not is_frozen(weights[module])}
    learning = {module for module in floats if weights[module].requires_grad}
    if 2 * sum(map(sizes.__getitem__, learning)) >= sum(map(sizes.__getitem__, floats)):
        # Packed layers count as not learning too, but not against those that an earlier call had to leave.
        paths = dict(model.named_modules(remove_duplicate=False))
        skipped = [paths[name] for name in vars(model).get(RECORD, Record()).skipped if name in paths]
        stacks = (module for module, each in found.items() if isinstance(each, Experts))  # freezing leaves them
        learning -= {*vocabulary_layers(model), *stacks, *(each for module in skipped for each in module.modules())}
    frozen = [module for module in sizes if not weights[module].requires_grad]
    return list(learning) if sum(map(sizes.__getitem__, learning)) < sum(map(sizes.__getitem__, frozen)) else []


def _learning_first(experts: nn.Module) -> Tensor:
    """Either of its stacks may be the one that learns."""
    stacks: list[Tensor] = [getattr(experts, name) for name in STACKS]
    return max(stacks, key=lambda each: each.requires_grad)


def _heads_with_outliers(model: nn.Module, found: Found) -> Iterator[nn.Module]:
    """Softmax ignores what a few huge inputs add to all logits alike, and not the rounding error that they multiply.

    The norm before the head bounds each input, whatever the text, so no sample of text is needed.
    """
    for module in filter(is_pretrained, model.modules()):
        for head in declared_layers(module, "get_output_embeddings"):
            linear, weight = found.get(head), getattr(head, "weight", None)
            if isinstance(linear, Linear) and isinstance(weight, Tensor) and not (weight.is_meta or codes_of(weight)):
                reaches = _reaches(module, found, linear.features()[0])
                if any(_is_too_far(reach, weight.T if linear.transposed else weight) for reach in reaches):
                    yield head


def _reaches(model: nn.Module, found: Found, width: int) -> Iterator[Tensor]:
    """The largest value that each feature can have after the last norm, and after the last one outside the layers."""
    repeated = {each for module in model.modules() if isinstance(module, nn.ModuleList) for each in module.modules()}
    norms = [each for module in model.modules() if isinstance(each := found.get(module), Norm)]

    def last_of(candidates: list[Norm]) -> Iterator[tuple[nn.Module, NormForm]]:
        for norm in reversed(candidates):
            form = norm.present()
            if form and form.weight and getattr(norm.module, form.weight).shape == (width,):
                yield norm.module, form
                return

    for module, form in {*last_of(norms), *last_of([each for each in norms if each.module not in repeated])}:
        gain, bias = (getattr(module, name).detach().float() if name else 0 for name in (form.weight, form.bias))
        yield abs(gain + form.offset) * width**0.5 + abs(bias)


def _is_too_far(reach: Tensor, weight: Tensor) -> bool:
    rows = weight.detach()[:: max(1, len(weight) // 1024)].float()
    step = fmean(float(group.abs().amax(-1).mean()) for group in rows.split(32, -1)) / 127
    largest = float(reach.max())
    return largest > _MOST_SPREAD * float(reach.median()) or largest * step / 12**0.5 > _MOST_NOISE
