"""A kernelized decoder, checked against the stock one, and then timed beside it and `torch.compile`."""

import statistics
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

import kernel_core as kc

from .benchmark import COMPILED, PARTS
from .conformance import full_precision_products
from .decoders import random_decoder, step, with_weights
from .models import Model
from .processes import Place
from .timing import seconds

STOCK = "stock"
FORMATS: dict[str, Literal["int4"] | None] = {"bfloat16": None, "int4": "int4"}
# In units of the stock model's distance from itself in float32. Two models that round as often, but at different
# places, lie 1.4 of those apart; the rest is for chance.
ALLOWED = 3.0
_BYTES_FOR_A_WEIGHT = 7  # at most: in bfloat16, int4 and float32 at once
_ROUNDS = 5


@dataclass(frozen=True)
class ModelPlan:
    shape: Model
    layers: int
    prompts: tuple[int, ...]  # tokens; each is checked, and the last is timed
    steps: int  # of decoding, after each prompt


@dataclass(frozen=True)
class ModelCheck:
    """`distance` and `allowed` are fractions of the length of a token's logits, at the worst token."""

    weights: str
    source: str
    distance: float
    allowed: float
    kernels: tuple[str, ...]  # "op/kernel"
    problems: tuple[str, ...]


@dataclass(frozen=True)
class ModelSpeed:
    prefill: float  # seconds for the prompt
    decode: float  # seconds for a step
    moved: int  # bytes that a step must read: the weights and the cache


def layers_that_fit(shape: Model, free: int) -> int:
    """In `free` bytes, of which a fifth is left for activations and the allocator's waste."""
    layer = shape.width * (3 * shape.inner + 2 * shape.dim * (shape.heads + shape.key_heads))
    return int((0.8 * free / _BYTES_FOR_A_WEIGHT - 2 * shape.vocabulary * shape.width) // layer)


@torch.no_grad()
def check_and_time(place: Place, plan: ModelPlan) -> Iterator[ModelCheck | dict[str, ModelSpeed]]:
    """The speeds come twice, since compiling may outlast the deadline. A model that is wrong is not timed."""
    place.call_as_users_do()
    full_precision_products()
    stock, source = random_decoder(plan.shape, plan.layers, place.torch_device)
    ids = torch.randint(plan.shape.vocabulary, (1, max(plan.prompts) + plan.steps), device=place.torch_device)
    contestants = {STOCK: stock}
    for weights in FORMATS:
        model, check = _checked(stock, source, weights, place.name, plan, ids)
        yield check
        if not check.problems:
            contestants[f"kernelized, {weights}"] = model
    speeds = _speeds(contestants, plan, ids)
    yield speeds
    compiled: Any = torch.compile(stock, backend=place.compiler)
    yield speeds | _speeds({COMPILED: compiled}, plan, ids)


def _checked(
    stock: nn.Module, source: str, weights: str, backend: str, plan: ModelPlan, ids: Tensor
) -> tuple[nn.Module, ModelCheck]:
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        model = kc.kernelize(with_weights(stock, lambda _, each: each), quantize=FORMATS[weights])
        with kc.trace() as trace:
            first = _logits(model, plan, ids)
        again = _logits(model, plan, ids)  # as it is timed: with cached plans, and with no trace to watch each call

    held = dict(model.named_parameters())  # to read a quantized one gives the values that its codes stand for
    expected = _logits(with_weights(stock, lambda name, _: held[name].float().bfloat16()), plan, ids)
    exact = _logits(with_weights(stock, lambda name, _: held[name].float()), plan, ids)
    distance, allowed = _distance(torch.stack([first, again]), expected), ALLOWED * _distance(expected, exact)

    problems = [str(each.message) for each in warned if issubclass(each.category, kc.PluginWarning)]
    if not distance <= allowed:
        problems.append(f"its logits are {distance:.2%} from the stock model's, and {allowed:.2%} is allowed")
    for each in trace.records:
        if each.fallback or each.backend not in (backend, PARTS):
            problems.append(f"{each.op} fell back to {each.backend}: {each.fallback or f'{backend} has no kernel'}")
    kernels = sorted({f"{each.op}/{each.name}" for each in trace.records if each.backend == backend})
    if not kernels:
        problems.append(f"no kernel of {backend} ran")
    report = kc.report(model)
    replayed = [each for each in report.replaced if each.kind == "layer" and each.detail.startswith("replayed as")]
    if len(replayed) != plan.layers or any("as written" in each.detail for each in replayed):
        problems.append(f"not every layer was replayed in every call:\n{report}")
    if FORMATS[weights] and not report.quantized_share:
        problems.append("no weight was quantized")
    return model, ModelCheck(weights, source, distance, allowed, tuple(kernels), tuple(problems))


def _logits(model: nn.Module, plan: ModelPlan, ids: Tensor) -> Tensor:
    """Of every token of each prompt and its steps. All models are fed the same tokens, whatever they would choose."""
    rows = []
    for prompt in plan.prompts:
        cache = None
        for new in ids[:, : prompt + plan.steps].split([prompt, *[1] * plan.steps], dim=1):
            logits, cache = step(model, new, cache)
            rows.append(logits[0].float())
    return torch.cat(rows)


def _distance(found: Tensor, expected: Tensor) -> float:
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


def _speeds(contestants: dict[str, nn.Module], plan: ModelPlan, ids: Tensor) -> dict[str, ModelSpeed]:
    prompt = plan.prompts[-1]
    unrecorded, recorded = (2, _ROUNDS) if ids.is_cuda else (0, 1)  # torch.compile compiles again as the cache grows
    rounds = [
        {name: _generation(model, ids, prompt, plan.steps) for name, model in contestants.items()}
        for _ in range(unrecorded + recorded)
    ][unrecorded:]
    cached = plan.layers * 2 * plan.shape.key_heads * plan.shape.dim * (prompt + plan.steps // 2)
    speeds = {}
    for name, model in contestants.items():
        prefill, decode = map(statistics.median, zip(*(each[name] for each in rounds), strict=True))
        weights = sum(each.nbytes for key, each in model.state_dict().items() if "embed_tokens" not in key)
        speeds[name] = ModelSpeed(prefill, decode, weights + cached * torch.bfloat16.itemsize)
    return speeds


def _generation(model: nn.Module, ids: Tensor, prompt: int, steps: int) -> tuple[float, float]:
    """Seconds for the prompt, and for a step. The host does not wait for the device between steps."""
    pieces, cache = iter(ids[:, : prompt + steps].split([prompt, *[1] * steps], dim=1)), None

    def advance() -> None:
        nonlocal cache
        _, cache = step(model, next(pieces), cache)

    return seconds(advance, ids.device), seconds(advance, ids.device, steps)
