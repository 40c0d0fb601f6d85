"""A trial in guarded memory: at two alignments, after other calls, and with gradients of several kinds."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial

import torch

from .._calling.dispatch import entry_point
from .._frozen import packed
from .._measure.gradients import Gradients, leaves
from .._measure.memory import same, spread
from .._measure.trial import Copies, Declined, Fault, Run, Trial, label
from .._ops.arguments import tensors, written
from .._plugins.records import Kernel
from ._cases import Case
from ._guards import Guarded, Placement
from ._history import arrays_in, bytes_of, other_values, with_other_rows
from ._subsets import Names, every_subset, suits_every_subset, usual_subsets


class GuardedTrial(Trial):
    """`watch(True)` and `watch(False)` bracket the kernel's own code, so that a crash or a hang there is its own."""

    def __init__(self, kernel: Kernel, case: Case, placement: Placement, watch: Callable[[bool], None]) -> None:
        super().__init__(case.truth, placement.device, backend=kernel.id, device_type=placement.device.type)
        self._case, self._arguments, self._roomy, self._watch = case, case.arguments, placement, watch
        self._packs = {name: pack for name, pack in (kernel.prepare or {}).items() if case.arguments[name] is not None}
        self._guard_allocations = True

    def forward(self) -> None:
        first = self._checked_run()
        if self._packs and self._case.thorough:
            self._share_packs()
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

    def _checked_run(self, gradients_of: tuple[str, ...] = (), when: str = "") -> Run:
        run = self._run_in(self._roomy, gradients_of, reused=self._case.thorough)
        try:
            self.check_outputs(run, when)
        except Fault as fault:
            if fault.kind != "values" or not self._case.thorough:
                raise
            self.check_outputs(self._run_in(self._roomy, gradients_of), when)
            raise Fault("stale", f"it is wrong once its inputs' memory has held other values: {fault}") from None
        return run

    def _share_packs(self) -> None:
        """One pack serves calls with any number of rows, and none of them may change it."""
        inputs = Guarded(self._arguments, self._roomy)
        frozen = {name: inputs.arguments[name] for name in self._packs}
        with self.running(inputs):
            packs = {name: packed(frozen[name], pack) for name, pack in self._packs.items()}
        before = [(name, each, bytes_of(each)) for name, pack in packs.items() for each in arrays_in(pack)]
        if other := with_other_rows(self.op, self._arguments):
            earlier = Guarded(other | dict.fromkeys(frozen), self._roomy)
            earlier.arguments |= frozen
            self._call_and_forget(earlier)
        run = self.run(inputs)
        for name, array, kept in before:
            if bytes_of(array) != kept:
                raise Fault("memory", f"it wrote to its pack of '{name}'")
        self.check_outputs(run, " (with packs that have served another number of rows)")

    def _call_and_forget(self, inputs: Guarded) -> None:
        with suppress(Fault), self.running(inputs):
            entry_point(self.op)(**inputs.arguments, **self._options)

    def backward(self, exhausted: set[Names] | None) -> bool:
        """Whether gradients were compared: of all floating inputs or, if it declines, of fewer; then of some.

        `exhausted` holds the sets of inputs of which the kernel has had every subset. With None, it never gets all.
        """
        floating = [name for name, each in tensors(self._arguments) if each.is_floating_point()]
        names = tuple(name for name in dict.fromkeys(floating) if name not in self.op.mutates)
        compared = False
        for of in (names[:count] for count in range(len(names), 0, -1)):
            if (wanted := self.truth.gradients(of)) is None:
                return False
            with suppress(Declined):
                # Autograd hands a backward pass gradients of any layout, whatever limits the kernel declares.
                for n, strided in enumerate(self._case.strided):
                    run = self._run_in(self._roomy, of) if n else self._checked_run(of, " (with gradients required)")
                    self._compare(run, of, wanted, " (from a strided incoming gradient)" * strided, strided=strided)
                compared = True
                break
        if not names:
            return False
        usual = usual_subsets(names, self._case.turn) if self._case.thorough else []
        compared |= self._with_only(usual, names)
        if compared and exhausted is not None and names not in exhausted and suits_every_subset(self.truth, names):
            exhausted.add(names)
            self._with_only([each for each in every_subset(names) if each not in usual], names)
        return compared

    def _with_only(self, subsets: Iterable[Names], names: Names) -> bool:
        """Whether it took any of these subsets of the inputs."""
        wanted, compared = self.truth.gradients(names), False
        assert wanted is not None
        for of in subsets:
            when = f" (when only {', '.join(of)} required a gradient)"
            with suppress(Declined):
                self.check_outputs(run := self._run_in(self._roomy, of), when)
                self._compare(run, of, wanted, when)
                compared = True
        return compared

    def _compare(self, run: Run, of: tuple[str, ...], wanted: Gradients, how: str, *, strided: bool = False) -> None:
        given = {
            f"the gradient of output {n}": spread(each) if strided else each for n, each in wanted.incoming.items()
        }
        self.check_gradients(run, of, wanted, Guarded(given, self._roomy), how)

    def _run_in(self, placement: Placement, gradients_of: tuple[str, ...] = (), *, reused: bool = False) -> Run:
        """If `reused`, the kernel has just been called on the same tensors, while they had other values."""
        inputs = Guarded(self._arguments, placement)
        if reused:
            leaves(inputs.arguments, gradients_of)
            with inputs.holding(partial(other_values, self.op)):
                self._call_and_forget(inputs)
            for each in written(self.op.mutates, inputs.arguments):
                each.detach_()  # that call may have made it part of a graph
        try:
            run = self.run(inputs, gradients_of)
        except Fault as fault:
            if self._guard_allocations and "not resizable" in str(fault.__cause__):  # as guarded storage is
                self._guard_allocations = False
                return self._run_in(placement, gradients_of, reused=reused)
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
