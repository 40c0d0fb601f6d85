"""Which kernels a card's timings would move ahead of the default."""

from collections.abc import Iterable

from .benchmark import PARTS, Timing


def faster_kernels(timings: Iterable[Timing]) -> list[str]:
    """Each "op/kernel" that met another kernel as the default, and beat it every time."""
    wins: dict[str, list[bool]] = {}
    for each in timings:
        for name in set(each.kernels) - {each.default, PARTS}:
            won = each.device[name] < each.device[each.default] and each.host[name] <= each.host[each.default]
            wins.setdefault(f"{each.op}/{name}", []).append(won)
    return sorted(name for name, results in wins.items() if all(results))


def entry(arch: str, timings: Iterable[Timing]) -> str:
    """A line of `RUN_ON_HARDWARE`."""
    names = ", ".join(f'"{name}"' for name in faster_kernels(timings))
    return f'"{arch}": {{{names}}},' if names else f'"{arch}": set(),'
