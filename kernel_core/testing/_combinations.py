"""Samples that meet each class of sizes with each pair of options, since a kernel has a path for each class."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import combinations, product
from typing import Any, NamedTuple

from .._measure.memory import spread
from .._ops.arguments import Arguments, map_tensors
from .._ops.op import Op
from .._ops.samples import Inputs

_Row = tuple[int, ...]  # for each option, the index of its value


@dataclass(frozen=True)
class Space:
    """The calls `build(t, size, **options)`. An option's first value is its plain one.

    Each of `sizes` meets every pair of options' values, each of `large` every value, and `huge` the plain ones.
    """

    build: Callable[..., Arguments]
    options: Mapping[str, Sequence[Any]]
    sizes: Mapping[str, Any]
    large: Mapping[str, Any] = field(default_factory=dict)
    huge: Mapping[str, Any] = field(default_factory=dict)


class Combination(NamedTuple):
    name: str
    make: Callable[[Inputs], Arguments]
    spare: bool  # it has one option alone, for a kernel that declines some others


def combinations_in(space: Space, *, gaps: bool) -> Iterator[Combination]:
    """With `gaps`, gaps between the rows of every tensor are one more option."""
    options = {**space.options, **({"gaps": (False, True)} if gaps else {})}
    levels = tuple(map(len, options.values()))
    alone = [
        tuple(n * (at == one) for at in range(len(levels))) for one, most in enumerate(levels) for n in range(most)
    ]
    for strength, sizes in ((2, space.sizes), (1, space.large), (0, space.huge)):
        rows = covering(levels, min(strength, len(levels)))
        for (label, size), row in product(sizes.items(), dict.fromkeys([*rows, *alone * (strength == 2)])):
            chosen = {name: values[n] for (name, values), n in zip(options.items(), row, strict=True)}
            words = [
                f"{name}={value}".removesuffix("=True")
                for (name, value), n in zip(chosen.items(), row, strict=True)
                if n
            ]

            def make(t: Inputs, size: Any = size, chosen: dict[str, Any] = chosen) -> Arguments:
                given = space.build(t, size, **{name: chosen[name] for name in space.options})
                apart = gaps and chosen["gaps"]
                return map_tensors(given, lambda _, each: spread(each, last=False) if apart else each, packed=False)

            yield Combination(f"{label}; {', '.join(words) or 'plain'}", make, row not in rows)


@cache
def covering(levels: tuple[int, ...], strength: int) -> list[_Row]:
    """Few rows, the plain one first, in which any `strength` options take all their values together."""

    def met(row: Mapping[int, int]) -> set[tuple[tuple[int, int], ...]]:
        return set(combinations(sorted(row.items()), strength))

    values = [[(at, n) for n in range(most)] for at, most in enumerate(levels)]
    rows = [dict.fromkeys(range(len(levels)), 0)]
    missing = {each for some in combinations(values, strength) for each in product(*some)} - met(rows[0])
    while missing:
        row = dict(min(missing))
        for at in [each for each in range(len(levels)) if each not in row]:
            row[at] = max(
                range(levels[at]), key=lambda n: (len(met(row | {at: n}) & missing), -(n + len(rows)) % levels[at])
            )
        rows.append(row)
        missing -= met(row)
    return [tuple(row[at] for at in range(len(levels))) for row in rows]


def space_of_samples(op: Op) -> Space | None:
    """For an outsider's op: its samples are the sizes, and its flags and literals the options."""
    single = [each for each in op.parameters if not each.many and not each.holds_tensors]
    choices = {each.name: each.allowed or (False, True) for each in single if each.allowed or each.kind == "bool"}
    if not choices:
        return None
    return Space(lambda t, make, /, **chosen: make(t) | chosen, choices, dict(op.samples))
