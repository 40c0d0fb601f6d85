"""A choice, as users read it."""

from dataclasses import dataclass
from typing import Any

from .._errors import NoKernelError
from .._plugins.call import Call
from .._plugins.records import id_of
from .._specs import as_json
from ..stored import public
from .contenders import Choice
from .process import install_hint


@public
@dataclass(frozen=True)
class Candidate:
    """A kernel, or a whole backend if `name` is None. `reason` is why it cannot run the call; None if it can."""

    backend: str
    name: str | None
    reason: str | None
    note: str | None = None

    @property
    def id(self) -> str:
        return id_of(self.backend, self.name)


@public
@dataclass(frozen=True)
class Explanation:
    """`candidates` are in ranked order. `fallback` is the reason, if the chosen kernel is a fallback.

    `profile` is the path of the profile that decided, if one did. `misfit` is why a profile's choice could not be kept.
    """

    call: Call
    chosen: Candidate | None
    candidates: tuple[Candidate, ...]
    fallback: str | None
    profile: str | None = None
    misfit: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """The same, as JSON's types."""
        record = as_json(self)
        return dict(record.pop("call") | record)

    def __str__(self) -> str:
        from .._tables import as_text

        rows = as_text(None, [row[:2] for row in rows_of(self)]) or "   no backend has a kernel for it"
        return "\n".join([str(self.call), rows, *([f"   {self.misfit}"] if self.misfit else [])])


def rows_of(why: Explanation) -> list[tuple[str, str, Candidate]]:
    """For each candidate: its id, marked if it is chosen, and the verdict."""
    rows = []
    for each in why.candidates:
        note = f" ({each.note})" if each.note else ""
        if each is not why.chosen:
            rows.append((f"   {each.id}", each.reason or f"accepts, but ranks lower{note}", each))
        else:
            how = ", as a fallback" if why.fallback else f" by the profile {why.profile}" if why.profile else ""
            rows.append((f"-> {each.id}", f"chosen{how}{note}", each))
    return rows


def explanation_of(choice: Choice) -> Explanation:
    chosen, candidates = None, []
    for contender, reason in choice.verdicts:
        kernel = contender.registered.kernel if contender.registered else None
        name, note = (kernel.name, kernel.note) if kernel else (None, None)
        candidates.append(Candidate(contender.backend, name, reason, note))
        if contender is choice.chosen:
            chosen = candidates[-1]
    return Explanation(choice.call, chosen, tuple(candidates), choice.fallback, choice.profile, choice.misfit)


def no_kernel_error(choice: Choice) -> NoKernelError:
    return NoKernelError(f"no kernel can run {explanation_of(choice)}{install_hint()}")
