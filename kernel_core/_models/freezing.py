"""Which weights are frozen, and which kernels that would let run."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import nn

from .._calling.queries import explain
from .._errors import ArgumentError
from .._layers.packed import PackedWeight, codes_of, is_frozen
from .._layers.replacement import RECORD, Record, Replacement, replacements_on
from .._specs import QuantizedSpec, TensorSpec, spec_of
from .._torch import ORDINARY_TYPES
from .holders import Holders, holders_of_weights
from .linears import Linear
from .sparing import to_keep_learning

_ROWS = (1, 8, 256)  # decoding, a batch that decodes, and a prompt


def targets(
    model: nn.Module, found: Mapping[nn.Module, Replacement], skipped: Collection[nn.Module]
) -> tuple[list[Holders], dict[nn.Module, str]]:
    """The weights to freeze, and why other linear layers keep theirs."""
    reasons = to_keep_learning(model, found)
    chosen: list[Holders] = []
    kept: dict[nn.Module, str] = {}
    for group in holders_of_weights(model, found, skipped):
        weight = group.weight
        plain = weight.whole if isinstance(weight, PackedWeight) else type(weight) in ORDINARY_TYPES
        if not (group.linears and plain and weight.ndim == 2 and weight.layout == torch.strided):
            continue
        # Codes cannot learn, whatever their layer is for.
        if reason := group.obstacle({} if codes_of(weight) or is_frozen(weight) else reasons):
            kept |= dict.fromkeys(group.layers, f"not frozen: {reason}")
        else:
            chosen.append(group)
    return chosen, kept


def gains(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    """The layers that `freeze=True` would give another kernel, and which."""
    paths = dict(model.named_modules(remove_duplicate=False))
    replaced = [each for module in paths.values() for each in replacements_on(module)]
    found = {each.module: each for each in replaced if isinstance(each, Linear) and each.present() is not None}
    spared = [paths[name] for name in vars(model).get(RECORD, Record()).skipped if name in paths]
    answers: dict[object, str | None] = {}
    for group in targets(model, found, {each for module in spared for each in module.modules()})[0]:
        for linear in () if is_frozen(group.weight) else group.linears:
            question = linear.registry, _specs(linear)
            if question not in answers:
                answers[question] = None
                with linear.registry or nullcontext(), suppress(ArgumentError):  # its bias may not fit its weight
                    answers[question] = _gain(*question[1])
            if answer := answers[question]:
                yield linear.module, answer


def _specs(linear: Linear) -> tuple[Any, ...]:
    """The dtype of its inputs; its weight as it is, and frozen; its bias."""
    weight: Any = linear.module.weight
    bias, (inputs, outputs) = getattr(linear.module, "bias", None), linear.features()
    weights: list[TensorSpec | QuantizedSpec]
    if codes := codes_of(weight):
        weights = [
            QuantizedSpec(codes.shape, codes.bits, codes.group_size, codes.device, each) for each in (False, True)
        ]
    else:
        strides = weight.stride()[:: -1 if linear.transposed else 1]
        weights = [
            TensorSpec((outputs, inputs), strides, weight.dtype, weight.device),
            TensorSpec((outputs, inputs), None, weight.dtype, weight.device, frozen=True),
        ]
    return weight.dtype, *weights, None if bias is None else spec_of(bias.detach())


def _gain(dtype: Any, plain: Any, frozen: Any, bias: TensorSpec | None) -> str | None:
    options: dict[str, Any]
    op, options = ("linear", {}) if isinstance(plain, TensorSpec) else ("quantized_linear", {"quantize_input": True})
    better: dict[str, list[int]] = {}
    for rows in _ROWS:
        x = TensorSpec((1, rows, plain.shape[1]), None, dtype, plain.device)
        before, after = (explain(op, x, weight, bias, **options).chosen for weight in (plain, frozen))
        if after and after.id != (before and before.id):
            better.setdefault(after.id, []).append(rows)
    kernels = [name if len(rows) == len(_ROWS) else f"{name} ({_as_rows(rows)})" for name, rows in better.items()]
    return f"freeze=True would let {' and '.join(kernels)} run" if kernels else None


def _as_rows(rows: list[int]) -> str:
    return "for 1 row" if rows == [1] else f"for {' or '.join(map(str, rows))} rows"
