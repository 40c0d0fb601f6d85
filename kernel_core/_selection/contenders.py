"""The records of a ranking, and of a choice."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .._ops.op import Op
from .._plugins.call import Call
from .._plugins.plugin import Plugin
from .._plugins.records import Answer
from .._plugins.registration import Registered
from .._specs import Device
from .policy import Policy

NOWHERE = 1 << 30  # the place of a name that is not in a list
# By which kernels of different ops are compared: precedence, whether no profile pins it, and its backend's rank.
Standing = tuple[tuple[int, ...], bool, float]


class Request(NamedTuple):
    op: Op
    arguments: dict[str, Any]  # specs and plain values, checked
    device: torch.device | Device  # a `Device` is an assumed one
    needs_grad: bool
    reference_only: str | None  # why only torch code can serve the call
    named: tuple[str, ...] | None


class Contender(NamedTuple):
    """A kernel in the running, or a kernel or whole backend that is excluded whatever the inputs."""

    backend: str
    registered: Registered | None
    device: Device
    excluded_because: str | None = None
    expected: bool = False  # if it does not run and the reference does, that is a fallback
    reference: bool = False
    hook: Callable[..., Answer] | None = None
    names: frozenset[str] = frozenset()
    depth: int = NOWHERE  # of its scope, from the innermost
    priority: tuple[int, int] = (0, 0)  # the backend's, then the kernel's
    precedence: tuple[int, ...] = (NOWHERE + 1,)  # by `backend=`, scope and `prefer`: these rank above a profile
    pinned: bool = False

    @property
    def standing(self) -> Standing:
        return self.precedence, not self.pinned, 0 if self.pinned else -self.priority[0]

    @property
    def id(self) -> str:
        return self.registered.kernel.id if self.registered else self.backend

    @property
    def reads_sizes(self) -> bool:
        """Whether its answer may differ between calls that differ only in shapes and strides."""
        kernel = self.registered.kernel if self.registered and not self.excluded_because else None
        return bool(kernel and (kernel.accepts or self.hook or kernel.contiguous))


Verdict = tuple[Contender, str | None]  # None: it accepts


class Choice(NamedTuple):
    call: Call
    chosen: Contender | None
    verdicts: list[Verdict]
    fallback: str | None
    profile: str | None = None  # its path, if it decided
    misfit: str | None = None  # why the profile's choice could not be kept
    parts: Any = None  # a composite's `Parts`


@dataclass(eq=False)
class Ranking:
    """The contenders for an op on a device, in order. A profile's subclass has an order for each of its pins."""

    contenders: list[Contender]
    device: Device
    policy: Policy
    asked_for: frozenset[str]  # names under which the reference, should it run, was wanted
    # For a composite: the backends that its ops could get, with their priorities, and a bound on their standing.
    backends: list[tuple[int, Plugin]]
    best_of_parts: Standing

    @property
    def strict(self) -> bool:
        return self.policy.strict

    def for_call(self, call: Call, reference_only: str | None) -> "Ranking":
        return self

    def reviewed(self, choice: Choice, *, quiet: bool) -> Choice:
        return choice

    def holds_for_all_sizes(self, choice: Choice) -> bool:
        return not any(contender.reads_sizes for contender, _ in choice.verdicts)
