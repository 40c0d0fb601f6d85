"""A choice, as users read it."""

from dataclasses import asdict, dataclass
from typing import Any

import torch

from .._errors import NoKernelError
from .._plugins.call import Call
from .._plugins.registry import plugins
from .._specs import QuantizedSpec, TensorSpec, dtype_name
from .choice import Choice
from .ranking import INSTALL_HINT


@dataclass(frozen=True)
class Candidate:
    """A kernel, or a whole backend if `name` is None. `reason` is why it cannot run the call; None if it can."""

    backend: str
    name: str | None
    reason: str | None
    note: str | None = None

    @property
    def id(self) -> str:
        return self.backend if self.name is None else f"{self.backend}/{self.name}"


@dataclass(frozen=True)
class Explanation:
    """`candidates` are in ranked order. `fallback` is the reason, if the chosen kernel is a fallback."""

    call: Call
    chosen: Candidate | None
    candidates: tuple[Candidate, ...]
    fallback: str | None

    def to_dict(self) -> dict[str, Any]:
        """The same, as JSON's types."""
        device = self.call.device
        return {
            "op": self.call.op,
            "arguments": {name: _plain(value) for name, value in self.call.items()},
            "device": _plain(asdict(device) | {"features": sorted(device.features)}),
            "needs_grad": self.call.needs_grad,
            "chosen": asdict(self.chosen) if self.chosen else None,
            "fallback": self.fallback,
            "candidates": [asdict(each) for each in self.candidates],
        }

    def __str__(self) -> str:
        width = max((len(each.id) for each in self.candidates), default=0)
        lines = [str(self.call)]
        for each in self.candidates:
            if each is self.chosen:
                mark, verdict = "->", "chosen, as a fallback" if self.fallback else "chosen"
            else:
                mark, verdict = "  ", each.reason or "accepts, but ranks lower"
            note = f" ({each.note})" if each.note and not each.reason else ""
            lines.append(f"{mark} {each.id:{width}}  {verdict}{note}")
        return "\n".join(lines if self.candidates else [*lines, "   no backend has a kernel for it"])


def _plain(value: object) -> Any:
    if isinstance(value, (TensorSpec, QuantizedSpec)):
        value = asdict(value)
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, (tuple, list)):
        return [_plain(item) for item in value]
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    return value if value is None or isinstance(value, (bool, int, float, str)) else str(value)


def explanation_of(choice: Choice) -> Explanation:
    chosen, candidates = None, []
    for contender, reason in choice.verdicts:
        kernel = contender.registered.kernel if contender.registered else None
        name, note = (kernel.name, kernel.note) if kernel else (None, None)
        candidates.append(Candidate(contender.backend, name, reason, note))
        if contender is choice.chosen:
            chosen = candidates[-1]
    return Explanation(choice.call, chosen, tuple(candidates), choice.fallback)


def no_kernel_error(choice: Choice) -> NoKernelError:
    hint = "" if "cpu_ref" in plugins() else f"\n{INSTALL_HINT}"
    return NoKernelError(f"no kernel can run {explanation_of(choice)}{hint}")
