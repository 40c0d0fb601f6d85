"""A kernel as the dispatcher gets it: its launcher is imported late, and no binary serves before it is checked."""

import importlib
import inspect
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

import kernel_core as kc

from ._buffers import layouts_of
from ._draft import Draft
from ._failures import mode, report
from ._first_use import Mismatch, check
from ._launch import Launch, is_capturing
from ._passes import Launchers
from ._plan import Plan, Plans, by_signature, plan_for
from ._probes import AXES
from ._target import Target


class Guard:
    """Takes no lock: a check runs autograd, whose threads may call kernels. Racing threads only check twice.

    `launcher` is a function's path in this package, and then the names of any parts that it is given first.
    """

    def __init__(self, op: str, name: str, launcher: str, target_of: Callable[[torch.device], Target]) -> None:
        self._op, self._name, self._path, self._target_of = op, name, launcher, target_of
        # The op's own order and defaults let the dispatcher pass a call on as it came.
        declared = inspect.signature(getattr(kc.ops, op)).parameters
        self._signature = inspect.Signature([each for name, each in declared.items() if name in AXES[op]])
        self._defaults = {name: declared[name].default for name in self._signature.parameters}
        self._trusted: set[Hashable] = set()  # binaries
        self._unbuilt: dict[Hashable, str] = {}  # by architecture and kind, since a failed build takes seconds
        self._wrong: dict[Hashable, str] = {}  # why, by architecture
        self._tables: list[Plans] = []
        self.run = self._planned(partial(self._forward, False))

    def gradient(self) -> kc.Gradient:
        planned = self._planned(self._backward)

        def backward(grads: Sequence[Tensor], saved: Sequence[Any], needs: Collection[str], **options: Any) -> Any:
            return planned(*map(_dense, grads), *saved, count=len(grads), needs=tuple(sorted(needs)), **options)

        return kc.Gradient(self._planned(partial(self._forward, True)), backward)

    def forget_plans(self) -> None:
        for plans in self._tables:
            plans.clear()

    def _planned(self, planner: Callable[..., tuple[Plan, bool]]) -> Callable[..., Any]:
        self._tables.append({})
        function: Any = by_signature(planner, self._tables[-1])
        function.__signature__, function.guard = self._signature, self
        return function  # type: ignore[no-any-return]

    @cached_property
    def launchers(self) -> Launchers:
        (path, _, name), parts = self._path.split()[0].rpartition("."), self._path.split()[1:]
        if path.startswith("_kernels."):
            try:
                importlib.import_module("triton")
            except (ImportError, OSError) as error:
                raise kc.KernelUnavailable(
                    f"Triton cannot be imported ({error}); install the version that your torch requires"
                ) from error
        module = vars(importlib.import_module(f".{path}", __package__))
        run = partial(module[name], *[module["PARTS"][each] for each in parts])
        return Launchers(run, module.get(f"{name}_saving"), module.get(f"{name}_gradients"))

    def _forward(self, saves: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Plan, bool]:
        arguments = dict(zip(self._defaults, args, strict=False)) | kwargs
        given, device = self._defaults | layouts_of(arguments), arguments[next(iter(self._defaults))].device
        target = self._target_of(device)
        culprit: Hashable = target.arch
        if reason := self._wrong.get(culprit):
            raise kc.KernelUnavailable(reason)
        try:
            # The backward pass is checked now, while all of the call's arguments are at hand.
            passes = self.launchers.passes(target, given, saves=saves)
            binaries = self._binaries(passes[0], device)
            if not binaries:  # torch has many kernels for an op, and one that is wrong says nothing of the others
                culprit = (target.arch, *passes[0].library_kernels)
                if reason := self._wrong.get(culprit):
                    raise kc.KernelUnavailable(reason)
            plan = plan_for(passes[0], binaries, device, arguments)
            if _is_unchecked(target):
                return plan, True
            binaries += [binary for each in passes[1:] for binary in self._binaries(each, device)]
            untried = {*binaries, *passes[0].library_kernels} - self._trusted
            if untried and is_capturing(device):
                return plan, False
            if untried:
                check(self._op, self.launchers, given, passes, binaries, device)
                self._trusted |= untried
            return plan, True
        except kc.KernelUnavailable as error:
            report(f"The kernel '{self._name}' for {self._op}", error, "The next kernel runs instead.")
            if isinstance(error, Mismatch):
                self._wrong[culprit] = str(error)
                self.forget_plans()
            raise

    def _backward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Plan, bool]:
        device, options = args[0].device, dict(kwargs)
        target, count = self._target_of(device), options.pop("count")
        try:
            draft, names = self.launchers.backward(target, args[:count], args[count:], **options)
            binaries = self._binaries(draft, device)
            is_trusted = _is_unchecked(target) or self._trusted.issuperset(binaries)
            if not is_trusted and not is_capturing(device):
                raise kc.KernelUnavailable("its saved tensors came back in a layout for which it was not checked")
            return plan_for(draft, binaries, device, [*names, *kwargs]), is_trusted
        except kc.KernelUnavailable as error:
            report(f"The backward kernel of {self._op}", error, "The reference computes its gradients.")
            raise

    def _binaries(self, draft: Draft, device: torch.device) -> list[Any]:
        return [self._binary(each, device, draft.target.arch) for each in draft.launches]

    def _binary(self, launch: Launch, device: torch.device, arch: str) -> Any:
        if self._unbuilt and (reason := self._unbuilt.get((arch, launch.kind()))):
            raise kc.KernelUnavailable(reason)
        try:
            return launch.binary(device, arch)
        except kc.KernelUnavailable as error:
            self._unbuilt[arch, launch.kind()] = str(error)
            raise


def _is_unchecked(target: Target) -> bool:
    return mode() != "on" or target.proven


def _dense(grad: Tensor) -> Tensor:
    """In the layout for which the backward pass was checked."""
    is_dense = grad.is_contiguous() and not grad.data_ptr() % 16
    return grad if is_dense else grad.clone(memory_format=torch.contiguous_format)
