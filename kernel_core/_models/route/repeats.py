"""One dispatch for all the layers whose calls have one signature.

Reading the signatures of some 20 tensors a layer is most of the Python cost of a token. Within one `generate` that
runs no code of the user's, weights cannot change, so layers that shared a plan for the first token share one for each
later token too. The first of them still takes the whole way of a call, every time.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ... import _cache
from ..._calling.plan import Plan
from ..._calling.signature import signature
from ..._calling.watching import is_watched
from ..._errors import KernelUnavailable
from ..._selection.process import find_op
from ..._specs import MAX_ALIGNMENT


class Repeats:
    def __init__(self) -> None:
        self._leaders: dict[int, int] = {}  # by a call's place among a token's: the first place with its signature
        self._plans: dict[int, Plan] = {}  # by leader, for this token

    def begin(self) -> bool:
        """Starts a token. False if a trace or the profiler must see each call."""
        self._plans.clear()
        return not is_watched()

    def call(self, place: int, way: Callable[..., Tensor], arguments: tuple[Any, ...]) -> Tensor:
        # The hidden states are a kernel's output: new and contiguous, but wherever that kernel chose to put them.
        aligned = not arguments[0].data_ptr() % MAX_ALIGNMENT
        plan = self._plans.get(self._leaders.get(place, place))
        if plan is not None and aligned:
            try:
                out: Tensor = plan.run(*arguments)
            except KernelUnavailable:
                self._plans.clear()
            except Exception as error:
                error.add_note(f"raised by kernel {plan.kernel.id} in {plan.call}")
                raise
            else:
                return out
        out = way(*arguments)
        if aligned:
            plan = _cache.tables.plans.get(signature(find_op(way), arguments, {}))
            if plan is not None:
                if place not in self._leaders:
                    self._leaders[place] = next((leader for leader, each in self._plans.items() if each is plan), place)
                self._plans[self._leaders[place]] = plan
        return out
