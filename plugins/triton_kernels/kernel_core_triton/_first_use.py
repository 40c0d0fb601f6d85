"""The functions that the dispatcher calls: they import a launcher late, and check it before it is trusted."""

import importlib
import inspect
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import cached_property, partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

import kernel_core as kc

from ._failures import mode, report
from ._probes import MATRIX_ROWS, Draw, Probe
from ._reference import definition
from ._target import Target

# Of a result's largest value, by the coarsest dtype in the call: eight roundings, or in float32 a sum in any order.
_ALLOWED = {torch.bfloat16: 3.2e-2, torch.float16: 4e-3, torch.float32: 2e-5}
_MOST_VARIANTS = 4096
_FEW_VALUES = 64


class _Mismatch(kc.KernelUnavailable):
    pass


class _Launchers(NamedTuple):
    """The last two are None for a kernel without a backward pass."""

    run: Callable[..., Any]
    saving: Any
    gradients: Any


class GuardedLauncher:
    """Takes no lock: a check runs autograd, whose threads may call kernels. Racing threads only check twice."""

    def __init__(
        self, op: str, name: str, launcher: str, probe: Probe, target_of: Callable[[torch.device], Target]
    ) -> None:
        self._op, self._name, self._path, self._probe, self._target_of = op, name, launcher, probe, target_of
        self._parameters = list(inspect.signature(probe).parameters)[1:]
        self.__signature__ = inspect.Signature(
            [inspect.Parameter(each, inspect.Parameter.KEYWORD_ONLY) for each in self._parameters]
        )
        # By variant: why it cannot run, or None. A failed build takes seconds, and decoding has a new call each token.
        self._verdicts: dict[Hashable, str | None] = {}
        self._wrong_on: dict[str, str] = {}  # by architecture

    @cached_property
    def _launchers(self) -> _Launchers:
        try:
            importlib.import_module("triton")
        except (ImportError, OSError) as error:
            raise kc.KernelUnavailable(
                f"Triton cannot be imported ({error}); install the version that your torch requires"
            ) from error
        file, name = self._path.split(".")
        module = vars(importlib.import_module(f"._kernels.{file}", __package__))
        return _Launchers(module[name], module.get(f"{name}_saving"), module.get(f"{name}_gradients"))

    def __call__(self, **arguments: Any) -> Any:
        return self._forward(False, **arguments)

    def gradient(self) -> kc.Gradient:
        forward: Any = partial(self._forward, True)
        forward.__signature__ = self.__signature__
        return kc.Gradient(forward, self._backward)

    def _backward(self, grads: Sequence[Tensor], saved: Sequence[Any], needs: Collection[str], **options: Any) -> Any:
        try:
            return self._launchers.gradients(self._target_of(grads[0].device), grads, saved, needs, **options)
        except kc.KernelUnavailable as error:
            report(f"The backward kernel of {self._op}", error, "The reference computes its gradients.")
            raise

    def _forward(self, training: bool, /, **arguments: Any) -> Any:
        device = arguments[self._parameters[0]].device
        target = self._target_of(device)
        variant = self._variant(target, arguments, training)
        if reason := self._wrong_on.get(target.arch) or self._verdicts.get(variant):
            raise kc.KernelUnavailable(reason)
        try:
            if variant not in self._verdicts and not _is_capturing(device):
                if mode() == "on" and not target.proven:
                    self._check(target, device, arguments, training)
                self._record(variant, None)
            return (self._launchers.saving if training else self._launchers.run)(target, **arguments)
        except kc.KernelUnavailable as error:
            report(f"The kernel '{self._name}' for {self._op}", error, "The next kernel runs instead.")
            if isinstance(error, _Mismatch):
                self._wrong_on[target.arch] = str(error)
            elif error.__cause__ is not None:  # not a limit that only this call's size has met
                self._record(variant, str(error))
            raise

    def _record(self, variant: Hashable, reason: str | None) -> None:
        if len(self._verdicts) >= _MOST_VARIANTS:
            self._verdicts.clear()
        self._verdicts[variant] = reason

    def _variant(self, target: Target, arguments: dict[str, Any], training: bool) -> Hashable:
        """Roughly what Triton compiles anew for: dtypes, options, gradients, and the tile that the sizes choose."""
        kinds: list[Hashable] = [target.arch, _route(self._op, arguments[self._parameters[0]].shape, arguments)]
        for name in self._parameters:
            value = arguments[name]
            if isinstance(value, Tensor):
                kinds += (value.dtype, training and value.requires_grad)
            elif isinstance(value, kc.QuantizedWeight):
                kinds += (value.bits, value.group_size)
            else:
                kinds.append(value if name == "dim" or isinstance(value, (str, bool)) else value is None)
        return tuple(kinds)

    def _check(self, target: Target, device: torch.device, arguments: dict[str, Any], training: bool) -> None:
        # The hooks hide the check from a checkpoint around the user's call, which counts the tensors that are saved.
        hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False), hooks:
            for call in self._probe(Draw(), **arguments):
                tensors = {name: each for name, each in call.items() if isinstance(each, Tensor)}
                allowed = max(_ALLOWED.get(each.dtype, _ALLOWED[torch.float32]) for each in tensors.values())
                needs = [name for name, each in tensors.items() if training and each.requires_grad]
                found = self._launched(target, {name: _on(device, each) for name, each in call.items()}, needs)
                expected = _defined(self._op, {name: _widened(each) for name, each in call.items()}, needs)
                for name, true in expected.items():
                    if not _is_close(found[name], true, allowed):
                        raise _Mismatch(
                            f"{self._op} disagreed with the reference in {name}, when first used on {target.arch}"
                        )

    def _launched(self, target: Target, call: dict[str, Any], needs: list[str]) -> dict[str, Tensor]:
        if not needs:
            return _named(self._launchers.run(target, **call), {})
        result, saved = self._launchers.saving(target, **call)
        options = {name: each for name, each in call.items() if not isinstance(each, Tensor)}
        return _named(result, self._launchers.gradients(target, _incoming(result), saved, needs, **options))


def _route(op: str, shape: torch.Size, arguments: dict[str, Any]) -> Hashable:
    """What the sizes choose of a kernel's code. The number of keys is no part of it, since it grows with each token."""
    width = (shape[arguments.get("dim", -1)] - 1).bit_length() if shape else 0
    if op == "attention":
        v, mask = arguments["v"], arguments["mask"]
        return shape[3], v.shape[3], shape[1], v.shape[1], _varying(mask, 4)[1:3]
    if op == "rope":
        return shape[-1], arguments["cos"].shape[-1]
    if not op.startswith("quantized"):
        return width
    rows = (min(prod(shape[:-1]), MATRIX_ROWS) - 1).bit_length()
    if op == "quantized_linear":
        return width, rows
    return width, rows, *[_varying(arguments[name], 2) for name in ("a_scale", "a_zero", "b_scale", "b_zero")]


def _varying(tensor: Tensor | None, rank: int) -> tuple[bool, ...]:
    """For each dimension, whether the tensor has more than one entry along it."""
    return () if tensor is None else (*[False] * (rank - tensor.ndim), *[size > 1 for size in tensor.shape])


def _is_capturing(device: torch.device) -> bool:
    """A check waits for the device, which would ruin a graph that is being captured."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _on(device: torch.device, value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().to(device).requires_grad_(value.requires_grad)
    return value.to(device) if isinstance(value, kc.QuantizedWeight) else value


def _widened(value: Any) -> Any:
    is_float = isinstance(value, Tensor) and value.is_floating_point()
    return value.detach().double().requires_grad_(value.requires_grad) if is_float else value


def _defined(op: str, call: dict[str, Any], needs: list[str]) -> dict[str, Tensor]:
    with torch.set_grad_enabled(bool(needs)):
        result = definition(op)(**call)
    if not needs:
        return _named(result, {})
    ends = [pair for pair in zip(_outputs(result), _incoming(result), strict=True) if pair[0].requires_grad]
    gradients = torch.autograd.grad(
        [end for end, _ in ends], [call[name] for name in needs], [grad for _, grad in ends]
    )
    return _named(result, dict(zip(needs, gradients, strict=True)))


def _outputs(result: Any) -> tuple[Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)


def _incoming(result: Any) -> tuple[Tensor, ...]:
    draw = Draw()
    return tuple(draw.normal(*each.shape).bfloat16().to(each) for each in _outputs(result))  # equal in every dtype


def _named(result: Any, gradients: Mapping[str, Tensor]) -> dict[str, Tensor]:
    outputs = {f"output {index}": each for index, each in enumerate(_outputs(result))}
    return outputs | {f"the gradient of {name}": each for name, each in gradients.items()}


def _is_close(found: Tensor, true: Tensor, allowed: float) -> bool:
    from kernel_core.testing import assert_near

    peak = float(true.detach().abs().max()) if true.numel() else 0.0
    # The gradients of very narrow rows cancel to nothing. In a wide softmax, this floor would exceed most true values.
    floor = 1e-5 if true.numel() <= _FEW_VALUES else 0.0
    try:
        assert_near(found, true, allowed * peak + floor)
    except AssertionError:
        return False
    return True
