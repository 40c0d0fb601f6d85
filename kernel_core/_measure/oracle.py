"""What a result should be: the reference in float64, within the op's tolerance."""

from functools import cached_property

import torch

from .._errors import ArgumentError, KernelCoreError, summary_of
from .._ops.arguments import Arguments, as_outputs, tensors, written
from .._ops.op import Op
from .._selection.ranking import reference_kernel
from .comparison import Expected, expectation
from .gradients import Gradients, expected_gradients
from .memory import copies_on_cpu, overlap
from .propagation import with_errors_of_parts


class Truth:
    """What the reference makes of checked arguments, which it leaves untouched. Each part is computed once."""

    def __init__(self, op: Op, arguments: Arguments) -> None:
        self.op, self.arguments = op, arguments
        self._gradients: dict[tuple[str, ...], Gradients | None] = {}

    @cached_property
    def outputs(self) -> list[Expected]:
        """The results, then the tensors that the op writes to."""
        op, arguments, reference = self.op, self.arguments, reference_kernel(self.op).kernel.fn
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            if op.outputs:
                dtypes = [dtype for _, dtype in op.outputs(arguments)]
            else:
                dtypes = [each.dtype for each in as_outputs(reference(**copies_on_cpu(arguments)))]
            wide = copies_on_cpu(op.round_inputs(arguments) if op.round_inputs else arguments, widen=True)
            slacks = [op.slack(wide, dtype) if op.slack else 0.0 for dtype in dtypes]
            results = as_outputs(reference(**wide)) + written(op.mutates, wide)
            dtypes += [each.dtype for each in written(op.mutates, arguments)]
            slacks += [0.0] * (len(results) - len(slacks))
            found = [expectation(op, *each) for each in zip(results, dtypes, slacks, strict=True)]
            return with_errors_of_parts(op, arguments, found) if op.parts else found

    @cached_property
    def may_alias(self) -> bool:
        """Whether the op's own body gives a result that shares memory with an input or with another result."""
        if self.op.body is None:
            return False
        given = copies_on_cpu(self.arguments)
        with torch.no_grad():
            results = as_outputs(reference_kernel(self.op).kernel.fn(**given))
        everything = results + [each for _, each in tensors(given)]
        return any(overlap(one, other) for index, one in enumerate(results) for other in everything[index + 1 :])

    def gradients(self, of: tuple[str, ...]) -> Gradients | None:
        if of not in self._gradients:
            self._gradients[of] = expected_gradients(self.op, self.arguments, of)
        return self._gradients[of]


def truth_of(op: Op, arguments: Arguments) -> Truth:
    """For arguments by name, from a user; `ArgumentError` if the op or its reference refuses them."""
    truth = Truth(op, op.checked(op.bind((), arguments)))
    try:
        if op.check_data:
            op.check_data(copies_on_cpu(truth.arguments))
        _ = truth.outputs
    except KernelCoreError:
        raise
    except Exception as error:  # a plugin's op may have no checks but those of its body
        raise ArgumentError(f"{op.name}: its reference cannot run these arguments: {summary_of(error)}") from None
    return truth
