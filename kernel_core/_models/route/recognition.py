"""Finding decoders that the block ops can stand for: a guess from their structure, and then a trial."""

import copy
import inspect
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ..._layers.replacement import Mismatch, Replacement, is_patched
from ..linears import Linear
from ..mlps import GatedMLP
from ..norms import Norm
from ..probes import WIDTH, agree, noise, probing, random_linear, stand_in
from ..rotary import Rotary
from .forward import INPUTS, Names, Route
from .generation import Generate, check_loop
from .layers import Parts

if TYPE_CHECKING:
    from ..survey import Survey

Found = Mapping[nn.Module, Replacement]
_VOCABULARY = 48
_WINDOW = 3  # in place of a real one, which only a very long probe would reach


def find_routes(model: nn.Module, survey: "Survey", skipped: Collection[nn.Module]) -> None:
    """Adds the routes to the survey, or the reasons that a model which generates text has none."""
    doubles: dict[nn.Module, tuple[Route, Route]] = {}
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and _is_decoder(module) and module not in skipped:
            try:
                with probing():
                    route = _guess(module, survey.found, skipped)
                    doubles[module] = route, _verified_double(route)
                survey.routes.append(route)
            except Mismatch as mismatch:
                survey.left[module, Route.kind] = str(mismatch)
    for module in model.modules():
        decoders = [(name, *doubles[child]) for name, child in module.named_children() if child in doubles]
        if isinstance(module, GenerationMixin) and len(decoders) == 1:
            try:
                with probing():
                    survey.routes.append(_verified_loop(module, *decoders[0]))
            except Mismatch as mismatch:
                survey.left[module, Generate.kind] = str(mismatch)


def _is_decoder(model: PreTrainedModel) -> bool:
    holds_layers = any(isinstance(child, nn.ModuleList) for child in model.children())
    return holds_layers and "cache" in inspect.signature(type(model).forward).parameters


def _guess(decoder: Any, found: Found, skipped: Collection[nn.Module]) -> Route:
    def only(what: str, names: list[str]) -> str:
        if len(names) != 1:
            raise Mismatch(f"it has {len(names) or 'no'} {what}, and the route needs one")
        return names[0]

    children = dict(decoder.named_children())
    names = Names(
        rotary=only("rotary embeddings", [n for n, each in children.items() if isinstance(found.get(each), Rotary)]),
        embedding=only("embeddings", [n for n, each in children.items() if isinstance(each, nn.Embedding)]),
        layers=only("lists of layers", [n for n, each in children.items() if isinstance(each, nn.ModuleList)]),
        norm=only("last norms", [n for n, each in children.items() if isinstance(found.get(each), Norm)]),
    )
    if tuple(inspect.signature(type(decoder).forward).parameters)[1:7] != INPUTS:
        raise Mismatch(f"its forward does not begin with {', '.join(INPUTS)}")
    if (name := decoder.config._attn_implementation) not in ("sdpa", "eager"):
        raise Mismatch(f"it uses the attention implementation {name!r}")
    if any(is_patched(module) for module in decoder.modules()):
        raise Mismatch("something else has replaced a module's forward")
    kept: list[Any] = DynamicCache(config=decoder.config).layers
    layers, window = children[names.layers], vars(decoder.config).get("sliding_window")
    if len(kept) != len(layers) or not all(
        type(each) is DynamicLayer or (type(each) is DynamicSlidingWindowLayer and each.sliding_window == window > 1)
        for each in kept
    ):
        raise Mismatch("its cache is not one of full or sliding attention for each layer")
    parts = [_parts(layer, each.is_sliding, found, skipped) for layer, each in zip(layers, kept, strict=True)]
    sizes = {(_outputs(found[each.projections[1]]), each.attention.head_dim) for each in parts}
    if len(sizes) != 1:
        raise Mismatch("its layers differ in their key heads")
    width, dim = sizes.pop()
    assert isinstance(dim, int)
    return Route(decoder, names, parts, width // dim, dim)


def _outputs(linear: Replacement) -> int:
    assert isinstance(linear, Linear)
    return linear.features()[1]


def _parts(layer: nn.Module, sliding: bool, found: Found, skipped: Collection[nn.Module]) -> Parts:
    norms = [each for child in layer.children() if isinstance(each := found.get(child), Norm)]
    mlps = [each for child in layer.children() if isinstance(each := found.get(child), GatedMLP)]
    attentions = [child for child in layer.children() if hasattr(child, "scaling") and hasattr(child, "head_dim")]
    if (len(norms), len(mlps), len(attentions)) != (2, 1, 1):
        raise Mismatch("a layer is not two norms, an attention and a gated MLP")
    attention, mlp = attentions[0], mlps[0]
    # The trial's scores are too small to show a cap of the usual size.
    if any("softcap" in name and value for name, value in vars(attention).items()):
        raise Mismatch("its attention caps its scores")
    # Names and the order of declaration only suggest the roles; the trial decides.
    inside = sorted(attention.named_children(), key=lambda each: ("qkv" + each[0][0]).index(each[0][0]))
    linears = [each for _, child in inside if isinstance(each := found.get(child), Linear) and not each.transposed]
    per_head = [each for _, child in inside if isinstance(each := found.get(child), Norm)]
    if len(linears) != 4 or mlp.form.gate == mlp.form.up:
        raise Mismatch("its projections are merged or transposed, and the block ops take them one by one")
    norms.sort(key=lambda norm: any(word in _name_in(layer, norm.module) for word in ("post", "mlp", "ffn", "feed")))
    if any(each.form.centred or each.form.offset or not each.form.weight for each in (*norms, *per_head)):
        raise Mismatch("its norms are not RMS norms times a weight")
    if [_width(each) for each in per_head] not in ([], [attention.head_dim] * 2):
        raise Mismatch("its attention has norms other than one for query heads and one for key heads")
    # A skipped nn.Linear only keeps its float weight.
    opaque = any(each in skipped and type(each) is not nn.Linear for each in layer.modules())
    return Parts(layer, attention, tuple(each.module for each in linears), (*norms, *per_head), mlp, sliding, opaque)


def _name_in(parent: nn.Module, child: nn.Module) -> str:
    return next(name for name, each in parent.named_children() if each is child)


def _width(norm: Norm) -> int:
    return len(getattr(norm.module, str(norm.form.weight)))


def _verified_double(route: Route) -> Route:
    """The route over a narrow stand-in of the whole decoder, once it has matched that stand-in's own forward."""
    decoder: Any = route.module
    embedding = nn.Embedding.from_pretrained(noise(_VOCABULARY, WIDTH))
    last_norm = getattr(decoder, route.names.norm)
    substitutes = {getattr(decoder, route.names.embedding): embedding, last_norm: stand_in(last_norm, width=WIDTH)}
    for parts in route.parts:
        # Large values expose a clamp; the output projection takes them back to the size of the residual.
        for index, (layer, gain) in enumerate(zip(parts.projections, (1.0, 1.0, 100.0, 0.003), strict=True)):
            outputs, inputs = layer.weight.shape  # type: ignore[misc]
            sizes = (inputs, WIDTH) if index == 3 else (WIDTH, outputs)
            substitutes[layer] = random_linear(*sizes, bias=layer.bias is not None, gain=gain)
        for name, gain in ((parts.mlp.form.gate, 1.0), (parts.mlp.form.up, 1.0), (parts.mlp.form.down, 0.3)):
            layer = getattr(parts.mlp.module, name)
            substitutes[layer] = random_linear(WIDTH, WIDTH, bias=layer.bias is not None, gain=gain)
        substitutes |= {norm.module: stand_in(norm.module, width=WIDTH) for norm in parts.norms[:2]}
    double = stand_in(decoder, substitutes)
    config = copy.deepcopy(decoder.config)
    config.output_attentions = config.output_hidden_states = False
    config.return_dict = config.use_cache = True
    if any(parts.sliding for parts in route.parts):
        config.sliding_window = _WINDOW
    for module in double.modules():
        if vars(module).get("config") is decoder.config:
            module.config = config

    paths = {module: name for name, module in decoder.named_modules()}

    def twin(module: nn.Module) -> nn.Module:
        found: nn.Module = double.get_submodule(paths[module])
        return found

    twins = [
        replace(
            parts,
            layer=twin(parts.layer),
            attention=twin(parts.attention),
            projections=tuple(map(twin, parts.projections)),
            norms=tuple(Norm(twin(norm.module), norm.form) for norm in parts.norms),
            mlp=GatedMLP(twin(parts.mlp.module), parts.mlp.form),
        )
        for parts in route.parts
    ]
    candidate = Route(double, route.names, twins, route.heads, route.dim)
    if reason := candidate.obstacle(hooks=False):
        raise Mismatch(reason)
    _try(candidate)
    return candidate


def _try(route: Route) -> None:
    """A padded prompt, its continuation far along, where scaling by position would show, and a call with no cache."""
    ids = torch.arange(14).view(2, 7) * 3
    mask = torch.tensor([[1] * 7, [0] * 2 + [1] * 5])
    positions = torch.tensor([[0, 1, 2, 3, 4, 40_000, 300_000], [0, 0, 0, 1, 2, 3, 4]])
    caches: list[Any] = [DynamicCache(config=route.module.config) for _ in range(2)]  # type: ignore[arg-type]
    calls: list[dict[str, Any]] = [
        dict(input_ids=ids[:, :5], attention_mask=mask[:, :5]),
        dict(input_ids=ids[:, 5:], attention_mask=mask, position_ids=positions[:, 5:]),
        dict(inputs_embeds=noise(2, 3, WIDTH), use_cache=False),
    ]
    for call in calls:
        ours, theirs = (
            run(**call, cache=cache if "input_ids" in call else None)
            for run, cache in zip((route.attempt, route.own), caches, strict=True)
        )
        same = type(ours) is type(theirs) and ours.keys() == theirs.keys()
        if not same or not agree(ours.last_hidden_state[:, -2:], theirs.last_hidden_state[:, -2:], 5e-4):
            raise Mismatch("its output differs from that of the block ops")
    for ours, theirs in zip(caches[0].layers, caches[1].layers, strict=True):
        if not agree(ours.keys[:1], theirs.keys[:1], 5e-4) or not agree(ours.values[:1], theirs.values[:1], 5e-4):
            raise Mismatch("its cache holds other keys than the block ops write")


def _verified_loop(model: Any, name: str, route: Route, double_route: Route) -> Generate:
    others = {each: child for each, child in model.named_children() if each != name}
    if len(others) != 1 or (head := model.get_output_embeddings()) not in others.values():
        raise Mismatch("it is more than a decoder and a head")
    # Large logits expose a cap.
    substitutes = {route.module: double_route.module, head: random_linear(WIDTH, _VOCABULARY, bias=False, gain=30)}
    double = stand_in(model, substitutes)
    double.config = double_route.module.config
    vars(double_route.module)["forward"] = double_route
    check_loop(Generate(double, name, *others))
    if is_patched(model, Generate.attribute):
        raise Mismatch("something else has already replaced its generate")
    return Generate(model, name, *others)
