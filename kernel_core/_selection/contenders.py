"""The records of a ranking, and of a choice."""

from collections.abc import Callable
from typing import NamedTuple

from .._plugins.call import Call
from .._plugins.records import Answer
from .._plugins.registration import Registered
from .._specs import Device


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
    depth: int = 1 << 30  # of its scope, from the innermost
    priority: tuple[int, int] = (0, 0)  # the backend's, then the kernel's
    precedence: tuple[int, ...] = (1 << 30,)  # by `backend=`, scope and `prefer`: what ranks above a profile's choice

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


class Ranking:
    """The contenders for an op on a device, in order. A profile's subclass has an order for each of its pins."""

    def __init__(self, contenders: list[Contender], device: Device, strict: bool, asked_for: frozenset[str]) -> None:
        self.contenders, self.device, self.strict = contenders, device, strict
        self.asked_for = asked_for  # names under which the reference, should it run, was wanted

    def for_call(self, call: Call, reference_only: str | None) -> "Ranking":
        return self

    def reviewed(self, choice: Choice, *, quiet: bool) -> Choice:
        return choice

    def holds_for_all_sizes(self, choice: Choice) -> bool:
        return not any(contender.reads_sizes for contender, _ in choice.verdicts)
