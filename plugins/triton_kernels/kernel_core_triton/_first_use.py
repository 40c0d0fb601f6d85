"""The check of binaries before their first use: they run on a small call of their kind, beside the reference."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import kernel_core as kc

from ._launch import cause, is_device_fault
from ._passes import Drafted, Launchers, as_outputs, backward_of, drafted, drafted_backward, options, trainable
from ._plan import buffers_for
from ._probes import Draw, elements, shrunk
from ._reference import definition
from ._target import Target

# Of a gradient's largest value, by the coarsest dtype in the call: eight roundings, or in float32 a sum in any order.
_ALLOWED = {torch.bfloat16: 3.2e-2, torch.float16: 4e-3, torch.float32: 2e-5}
_FEW_VALUES = 64


class Mismatch(kc.KernelUnavailable):
    pass


def check(
    op: str, launchers: Launchers, given: dict[str, Any], passes: Sequence[Drafted], binaries: Sequence[Any],
    device: torch.device,
) -> None:  # fmt: skip
    """`binaries` are those of the launches in the `passes` of the user's call."""
    from kernel_core.testing import assert_matches

    target, saves = passes[0].draft.target, len(passes) > 1
    probe, small_target = _probe(op, launchers, given, passes)
    built = dict(zip([kind for each in passes for kind in each.kinds()], binaries, strict=True))
    needs = trainable(given) if saves or torch.is_grad_enabled() else ()
    # The hooks hide the check from a checkpoint around the user's call, which counts the tensors that are saved.
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"), hooks:
        call, placed = Draw().call(probe, device)
        try:
            result, found = _launched(launchers, small_target, placed, needs, saves, built)
        except RuntimeError as error:
            if is_device_fault(error):
                raise
            raise Mismatch(f"{op} failed when first used on {target.arch} ({cause(error)})") from error
        try:
            assert_matches(op, result, **call)
            _assert_gradients(op, call, found)
        except AssertionError as error:
            raise Mismatch(f"it disagreed with the reference when first used on {target.arch}: {error}") from None


def _probe(op: str, launchers: Launchers, given: dict[str, Any], passes: Sequence[Drafted]) -> tuple[Any, Target]:
    """The smallest call whose launches are of the same kinds. One that fills a card may need a smaller card for that."""
    real, saves = passes[0].draft, len(passes) > 1

    def kinds(drafts: Sequence[Drafted]) -> list[Hashable]:
        return [[*each.kinds(), *each.draft.library_kernels] for each in drafts]  # type: ignore[misc]

    wanted, found = kinds(passes), []
    for target in (real.target, replace(real.target, processors=1)):

        def suits(call: dict[str, Any], target: Target = target) -> bool:
            forward = drafted(launchers.saving if saves else launchers.run, target, real.given, call)
            return kinds([forward, backward_of(forward, launchers, call)] if saves else [forward]) == wanted

        found += [(call, target)] if (call := shrunk(op, given, suits)) else []
    return min(found, key=lambda each: elements(each[0]))


def _launched(
    launchers: Launchers, target: Target, call: dict[str, Any], needs: Collection[str], saves: bool,
    built: Mapping[Hashable, Any],
) -> tuple[Any, Mapping[str, Tensor]]:  # fmt: skip
    def run(one_pass: Drafted, tensors: list[Tensor]) -> Any:
        plan = one_pass.plan([built[kind] for kind in one_pass.kinds()], tensors[0].device)
        return plan(tensors, [each.data_ptr() for each in tensors])

    given, tensors = buffers_for(call)
    if not saves:
        with torch.set_grad_enabled(bool(needs)):
            result = run(drafted(launchers.run, target, len(tensors), given), tensors)
        return result, _by_autograd(result, call, needs)
    result, saved = run(drafted(launchers.saving, target, len(tensors), given), tensors)
    found = run(*drafted_backward(launchers, target, _incoming(result), saved, needs=needs, **options(given)))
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
        # The gradients of very narrow rows cancel to nothing. In a wide softmax, this floor would exceed most values.
        floor = 1e-5 if min(true.numel(), *true.shape[-1:]) <= _FEW_VALUES else 0.0
        try:
            assert_near(found[name], true, allowed * peak + floor)
        except AssertionError as error:
            raise AssertionError(f"{op}, the gradient of {name}: {error}") from None
