"""What was replaced, what was left, and why."""

import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch import nn

from .._errors import bad_argument, kind_of
from .._layers.packed import codes_of, is_frozen
from .._layers.replacement import RECORD, Record, replacements_on
from .._specs import as_json
from .._tables import as_text
from ..stored import stored
from .changes import is_quantized
from .freezing import gains
from .replayed import Formed, Replayed


@stored
@dataclass(frozen=True)
class ReportEntry:
    """`name` is the module's, as in `named_modules`. `detail` is what runs in its place, or why it was left."""

    name: str
    module: str
    kind: str | None
    detail: str


@stored
@dataclass(frozen=True, repr=False)
class ModelReport:
    replaced: tuple[ReportEntry, ...]
    left: tuple[ReportEntry, ...]
    quantized_share: float = 0.0  # of the model's parameters, by count

    def to_dict(self) -> dict[str, Any]:
        """The same, as JSON's types."""
        return dict(as_json(self))

    def __repr__(self) -> str:
        if not self.replaced and not self.left:
            return "nothing is replaced: kernelize has not changed this model"
        tables = {"replaced": _rows(self.replaced), "left alone": _rows(self.left)}
        lines = iter(as_text(None, [("", *row) for rows in tables.values() for row in rows], right=[1]).splitlines())
        shown = [line for title, rows in tables.items() if rows for line in (title, *islice(lines, len(rows)))]
        return "\n".join(
            shown + [f"{self.quantized_share:.1%} of the weights are quantized"] * bool(self.quantized_share)
        )


def _rows(entries: tuple[ReportEntry, ...]) -> list[tuple[str, str, str, str]]:
    """One row for what repeats from layer to layer."""
    groups: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for each in entries:
        detail = f"{each.kind}: {each.detail}" if each.kind and each.kind not in each.detail else each.detail
        groups[re.sub(r"(?<![^.])\d+(?![^.])", "*", each.name), each.module, detail].append(each.name)
    return [
        (str(len(names)), (pattern if len(names) > 1 else names[0]) or "(the model)", module, detail)
        for (pattern, module, detail), names in groups.items()
    ]


def checked_model(model: object, of: str) -> None:
    if not isinstance(model, nn.Module):
        hint = ", such as its .model" if isinstance(getattr(model, "model", None), nn.Module) else ""
        raise bad_argument("model", kind_of(model), f"a torch.nn.Module{hint}", of=of)


def report(model: nn.Module) -> ModelReport:
    """What `kernelize` replaced and left, and how each layer last ran. Print it, or read `replaced` and `left`."""
    checked_model(model, "report")
    replaced, left = [], []
    inlined: set[nn.Module] = set()  # in the program of a module around them
    modules, advice = dict(model.named_modules()), dict(gains(model))
    for name, module in modules.items():
        kind = type(module).__name__
        for each in replacements_on(module):
            obstacle = None if module in inlined else each.obstacle()
            if isinstance(each, Formed) and each.present() is None:
                obstacle = "its code has changed since kernelize"
            if obstacle:
                left.append(ReportEntry(name, kind, each.kind, obstacle))
                continue
            detail = "; ".join(filter(None, (each.describe(), advice.get(module))))
            replaced.append(ReportEntry(name, kind, each.kind, detail))
            inlined.update(module.modules() if isinstance(each, Replayed) and each.was_replayed() else ())
        if isinstance(module, nn.Embedding) and (codes := codes_of(module.weight)):
            detail = f"rows of an int{codes.bits} weight" + ", frozen" * is_frozen(module.weight)
            replaced.append(ReportEntry(name, kind, "embedding", detail))
        elif isinstance(module, nn.Embedding) and is_frozen(module.weight):
            replaced.append(ReportEntry(name, kind, "embedding", "rows of a frozen weight"))
        for inner, subject, reason in vars(module).get(RECORD, Record()).left:
            path = ".".join(filter(None, (name, inner)))
            weight = getattr(modules.get(path), "weight", None)
            done = {"quantization": path in modules and is_quantized(modules[path]), "freezing": is_frozen(weight)}
            if path in modules and not done.get(subject, weight is not None and any(done.values())):
                left.append(ReportEntry(path, type(modules[path]).__name__, subject or None, reason))
    sizes = [(each.numel(), bool(codes_of(each))) for each in model.parameters() if not nn.parameter.is_lazy(each)]
    share = sum(size for size, has_codes in sizes if has_codes) / max(1, sum(size for size, _ in sizes))
    return ModelReport(tuple(replaced), tuple(left), share)
