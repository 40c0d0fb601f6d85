"""The check of binaries before their first use: they run on a small call of their kind, beside the reference."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import kernel_core as kc

from ._buffers import layouts_of
from ._draft import Draft
from ._launch import Launch, cause, is_device_fault
from ._passes import Launchers, as_outputs, options, trainable
from ._plan import Plan, plan_for
from ._probes import Draw, shrunk
from ._reference import definition

# Of a gradient's largest value, by the coarsest dtype in the call: eight roundings, or in float32 a sum in any order.
_ALLOWED = {torch.bfloat16: 3.2e-2, torch.float16: 4e-3, torch.float32: 2e-5}
_FEW_VALUES = 64


class Mismatch(kc.KernelUnavailable):
    pass


def check(
    op: str, launchers: Launchers, given: dict[str, Any], passes: Sequence[Draft], binaries: Sequence[Any],
    device: torch.device,
) -> None:  # fmt: skip
    """`binaries` are those of the launches in the `passes` of the user's call."""
    from kernel_core.testing import assert_matches

    # On a card of one processor, a small call loops as a large one does.
    target = replace(passes[0].target, processors=1, checking=True)
    saves, wanted = len(passes) > 1, _kinds(passes)
    draft = partial(launchers.passes, target, saves=saves, like=passes[0])
    probe = shrunk(op, given, lambda call: _kinds(draft(call)) == wanted)
    built = dict(zip([launch.kind() for each in passes for launch in each.launches], binaries, strict=True))
    needs = trainable(given) if saves or torch.is_grad_enabled() else ()
    # The hooks hide the check from a checkpoint around the user's call, which counts the tensors that are saved.
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"), hooks:
        call, placed = Draw().call(probe, device)
        try:
            result, found = _launched(launchers, draft(layouts_of(placed))[0], placed, needs, saves, built)
        except Exception as error:
            if is_device_fault(error):
                raise
            raise Mismatch(f"{op} failed when first used on {target.arch} ({cause(error)})") from error
        try:
            written = [placed[name] for name in ("keys", "values") if name in placed]
            assert_matches(op, (result, *written) if written else result, **call)
            _assert_gradients(op, call, found)
        except AssertionError as error:
            raise Mismatch(f"it disagreed with the reference when first used on {target.arch}: {error}") from None


def _kinds(drafts: Sequence[Draft]) -> list[set[Hashable]]:
    """A call that works in chunks launches a binary again and again."""
    return [{*map(Launch.kind, each.launches), *each.library_kernels} for each in drafts]


def _launched(
    launchers: Launchers, first: Draft, call: dict[str, Any], needs: Collection[str], saves: bool,
    built: Mapping[Hashable, Any],
) -> tuple[Any, Mapping[str, Tensor]]:  # fmt: skip
    device = next(iter(call.values())).device

    def plan(draft: Draft, parameters: Iterable[str]) -> Plan:
        return plan_for(draft, [built[each.kind()] for each in draft.launches], device, parameters)

    forward = plan(first, call)
    if not saves:
        with torch.set_grad_enabled(bool(needs)):
            result = forward(**call)
        return result, _by_autograd(result, call, needs)
    result, saved = forward(**call)
    grads, named = _incoming(result), options(call)
    backward, names = launchers.backward(first.target, grads, saved, needs=needs, **named)
    found = plan(backward, [*names, *named])(*grads, *saved, **named)
    return result, {name: found[name] for name in needs}


def _incoming(result: Any) -> tuple[Tensor, ...]:
    draw = Draw()
    return tuple(draw.normal(*each.shape).bfloat16().to(each) for each in as_outputs(result))  # equal in every dtype


def _by_autograd(result: Any, call: dict[str, Any], needs: Collection[str]) -> dict[str, Tensor]:
    if not needs:
        return {}
    ends = [pair for pair in zip(as_outputs(result), _incoming(result), strict=True) if pair[0].requires_grad]
    outputs, grads = zip(*ends, strict=True)
    return dict(zip(needs, torch.autograd.grad(outputs, [call[name] for name in needs], grads), strict=True))


def _assert_gradients(op: str, call: dict[str, Any], found: Mapping[str, Tensor]) -> None:
    from kernel_core.testing import assert_near

    if not found:
        return
    floats = {name: each for name, each in call.items() if isinstance(each, Tensor) and each.is_floating_point()}
    wide = call | {name: each.double().requires_grad_(name in found) for name, each in floats.items()}
    with torch.enable_grad():
        expected = _by_autograd(definition(op)(**wide), wide, found.keys())
    allowed = max(_ALLOWED[each.dtype] for each in floats.values())
    for name, true in expected.items():
        peak = float(true.abs().max()) if true.numel() else 0.0
        # The gradients of scores may cancel to nothing, as over one key. Their errors follow the inputs, of about 1.
        peak = max(peak, 1.0) if op == "attention" else peak
        # The gradients of very narrow rows cancel to nothing. In a wide softmax, this floor would exceed most values.
        floor = 1e-5 if min(true.numel(), *true.shape[-1:]) <= _FEW_VALUES else 0.0
        try:
            assert_near(found[name], true, allowed * peak + floor)
        except AssertionError as error:
            raise AssertionError(f"{op}, the gradient of {name}: {error}") from None
