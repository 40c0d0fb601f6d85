"""A trial in guarded memory, at two alignments and with gradients of two layouts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch

from .._measure.memory import same, spread
from .._measure.trial import Copies, Declined, Fault, Run, Trial, label
from .._ops.arguments import tensors
from ._cases import Case
from ._guards import Guarded, Placement


class GuardedTrial(Trial):
    """`watch(True)` and `watch(False)` bracket the kernel's own code, so that a crash or a hang there is its own."""

    def __init__(self, kernel: str, case: Case, placement: Placement, watch: Callable[[bool], None]) -> None:
        super().__init__(case.truth, placement.device, backend=kernel, device_type=placement.device.type)
        self._arguments, self._roomy, self._watch = case.arguments, placement, watch
        self._guard_allocations = True

    def forward(self) -> None:
        first = self._run_in(self._roomy)
        self.check_outputs(first)
        kept = [each.clone() for each in first.outputs]
        try:
            second = self._run_in(replace(self._roomy, tight=True))
        except Declined:  # its `accepts` may ask for an alignment
            second = self._run_in(self._roomy)
        self.check_new(first, second)
        if all(map(same, kept, second.outputs)):
            return
        # A sum may be split in another way at another alignment. That result must be right too, and each repeatable.
        self.check_outputs(second, " (on a second call, with the inputs at their least alignment)")
        if not all(map(same, kept, self._run_in(self._roomy).outputs)):
            raise Fault("repeatability", "two calls with the same inputs gave different results")

    def backward(self) -> bool:
        """Whether gradients were compared: those of all floating inputs or, if the kernel declines, of fewer."""
        floating = [name for name, each in tensors(self._arguments) if each.is_floating_point()]
        names = tuple(name for name in dict.fromkeys(floating) if name not in self.op.mutates)
        for of in (names[:count] for count in range(len(names), 0, -1)):
            if (wanted := self.truth.gradients(of)) is None:
                return False
            try:
                # Autograd hands a backward pass gradients of any layout, whatever limits the kernel declares.
                for how in ("", " (from a strided incoming gradient)"):
                    run = self._run_in(self._roomy, of)
                    self.check_outputs(run, " (with gradients required)")
                    given = {f"the gradient of output {n}": spread(g) if how else g for n, g in wanted.incoming.items()}
                    self.check_gradients(run, of, wanted, Guarded(given, self._roomy), how)
            except Declined:
                continue
            return True
        return False

    def _run_in(self, placement: Placement, gradients_of: tuple[str, ...] = ()) -> Run:
        try:
            run = self.run(Guarded(self._arguments, placement), gradients_of)
        except Fault as fault:
            if self._guard_allocations and "not resizable" in str(fault.__cause__):  # as guarded storage is
                self._guard_allocations = False
                return self._run_in(placement, gradients_of)
            raise
        for index, output in enumerate(run.outputs):
            if isinstance(output, torch.Tensor) and output.device != self.device:
                raise Fault("form", f"{label(self.truth, index)} is on {output.device}, expected {self.device}")
        return run

    def poison(self) -> None:
        """Guarded allocations are poisoned already."""

    @contextmanager
    def running(self, inputs: Copies) -> Iterator[None]:
        assert isinstance(inputs, Guarded)
        self._watch(True)
        try:
            with super().running(inputs), inputs.allocations if self._guard_allocations else nullcontext():
                yield
        finally:
            # After an illegal access this raises for good, and ends the worker as a crash would.
            if self.device.type != "cpu":
                torch.accelerator.synchronize(self.device)
            self._watch(False)
