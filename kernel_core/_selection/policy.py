"""What a user can set, as layers, and what a stack of layers means for one op."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from .._ops.op import Op
from .._plugins.records import Kernel
from .._plugins.registration import Registered
from ..stored import stored

if TYPE_CHECKING:
    from .._profiles.records import Profile

# (op, names) pairs; an op of None stands for every op.
Rules = tuple[tuple[str | None, tuple[str, ...]], ...]


@stored
@dataclass(frozen=True)
class Layer:
    """One `use` block's settings, or the process's. None leaves a setting to the layers outside."""

    kernels: tuple[tuple[Op, Kernel], ...] = ()
    prefer: Rules | None = None
    disable: Rules | None = None
    only: Rules | None = None
    strict: bool | None = None
    profile: "Profile | Literal[False] | None" = None
    registered: tuple[Registered, ...] = field(default=(), compare=False)
    # The key of the scope that it last made, by that of the scope outside: entering it again compares no settings.
    latest: dict[Any, Any] = field(default_factory=dict, init=False, compare=False, repr=False)


class Policy(NamedTuple):
    """The settings in force for one op. `kernels` holds the scoped kernels, layer by layer from the innermost."""

    kernels: tuple[tuple[Registered, ...], ...]
    prefer: dict[str, int]  # each name's place, which can be compared with that of another op's
    disable: frozenset[str]
    only: frozenset[str] | None
    strict: bool
    profile: "Profile | None"
    only_is_its_own: bool  # `only` comes from a rule for this very op

    def shuts_out(self, names: frozenset[str]) -> str | None:
        """Why a kernel that answers to these names may not run."""
        if names & self.disable:
            return "disabled"
        if self.only is not None and not names & self.only:
            return f"shut out by only=[{', '.join(sorted(self.only))}]"
        return None


def _names(rules: Rules | None, op: str | None) -> tuple[str, ...]:
    return tuple(name for rule_op, names in rules or () if rule_op == op for name in names)


def policy_for(op: str | None, layers: Sequence[Layer]) -> Policy:
    """Merge layers, innermost first. Preferences and disabled names add up; of the rest, the innermost holds."""
    only, is_its_own = None, False
    for layer in layers:
        ruled = {rule_op for rule_op, _ in layer.only or ()}
        if op in ruled or None in ruled:
            only, is_its_own = frozenset(_names(layer.only, op if op in ruled else None)), op in ruled
            break
    prefer: dict[str, int] = {}
    for place, names in enumerate(_names(layer.prefer, ruled) for layer in layers for ruled in (op, None)):
        for index, name in enumerate(names):
            prefer.setdefault(name, place << 12 | index)
    return Policy(
        kernels=tuple(tuple(each for each in layer.registered if each.kernel.op == op) for layer in layers),
        prefer=prefer,
        disable=frozenset(name for layer in layers for name in _names(layer.disable, op) + _names(layer.disable, None)),
        only=only,
        strict=next((layer.strict for layer in layers if layer.strict is not None), False),
        profile=next((layer.profile or None for layer in layers if layer.profile is not None), None),
        only_is_its_own=is_its_own,
    )


def ops_named(layer: Layer) -> set[str | None]:
    """The ops that the layer's rules single out, and None for all the others."""
    return {None, *(op for rules in (layer.prefer, layer.disable, layer.only) for op, _ in rules or ())}
