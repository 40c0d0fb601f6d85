"""The records of a ranking."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .._plugins.records import Answer
from .._plugins.registration import Registered
from .._specs import Device

if TYPE_CHECKING:
    from .profiles.steering import Guide


@dataclass(frozen=True)
class Contender:
    """A kernel in the running, or a kernel or whole backend that is `out` whatever the inputs."""

    backend: str
    registered: Registered | None
    device: Device
    out: str | None = None
    # If it does not run and the reference does, that is a fallback.
    expected: bool = False
    reference: bool = False
    hook: Callable[..., Answer] | None = None
    names: frozenset[str] = frozenset()
    depth: int = 1 << 30  # of its scope, from the innermost
    priority: tuple[int, int] = (0, 0)  # the backend's, then the kernel's
    precedence: tuple[int, ...] = (1 << 30,)  # by `backend=`, scope and `prefer`: what ranks above a profile's choice

    @property
    def id(self) -> str:
        return self.registered.kernel.id if self.registered else self.backend


@dataclass(frozen=True)
class Ranking:
    contenders: tuple[Contender, ...]
    device: Device
    strict: bool
    asked_for: frozenset[str]  # names under which the reference, should it run, was wanted
    guide: "Guide | None" = None  # of the profile in force


Verdict = tuple[Contender, str | None]  # None: it accepts
