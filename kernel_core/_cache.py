"""What is remembered between calls, and the one way to forget it."""

import threading
from dataclasses import dataclass, field
from typing import Any

LIMIT = 4096  # entries per table


@dataclass(frozen=True)
class Tables:
    """Results that hold until a plugin or a process-wide setting changes.

    A change replaces the whole object. Whoever computes an entry takes the object first and stores into that one, so
    a result that raced with a change lands in tables that nobody reads again.
    """

    plans: dict[Any, Any] = field(default_factory=dict)
    templates: dict[Any, Any] = field(default_factory=dict)
    rankings: dict[Any, Any] = field(default_factory=dict)
    # Kernels that raised KernelUnavailable, with the reason for each call signature.
    set_aside: dict[Any, dict[str, str]] = field(default_factory=dict)


tables = Tables()
latest_plans = [tables.plans]  # where the native key finds them without a lookup
scope_keys: dict[Any, Any] = {}  # they stand for settings alone, so no change outdates them


class Training:
    """Whether compiled code may inline a reference that nothing could replace. Dynamo guards on `may_inline` alone."""

    def __init__(self) -> None:
        self.may_inline = True
        self._reasons: set[object] = set()
        self._lock = threading.RLock()

    def steer(self, reason: object = "for good", *, holds: bool = True) -> None:
        """The program has added a kernel or restricted the choice; or a trace, the `reason`, has opened or closed."""
        with self._lock:
            (self._reasons.add if holds else self._reasons.discard)(reason)
            self.may_inline = not self._reasons


training = Training()


def forget() -> None:
    global tables
    tables = Tables()
    latest_plans[0] = tables.plans


def store(table: dict[Any, Any], key: object, value: object) -> None:
    """Emptying a full table costs each live signature one miss, and spares every hit the bookkeeping of an LRU."""
    if len(table) >= LIMIT:
        table.clear()
    table[key] = value
