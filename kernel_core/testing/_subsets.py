"""Which of a case's inputs require a gradient, since a backward pass may have a path for each subset."""

from itertools import combinations

from .._measure.oracle import Truth
from .._ops.arguments import tensors

Names = tuple[str, ...]

_MOST_INPUTS = 10
_MOST_ELEMENTS = 20_000_000  # in the inputs of all the calls that one case makes for its subsets


def every_subset(names: Names) -> list[Names]:
    """But for none and all."""
    return [each for count in range(1, len(names)) for each in combinations(names, count)]


def usual_subsets(names: Names, turn: int | None) -> list[Names]:
    """Each input alone, each pair, and all but each. Where an op has many cases, they take these in turns."""
    counts = sorted({1, 2, len(names) - 1} & set(range(1, len(names))))
    subsets = [each for count in counts if count != 2 or len(names) < 6 for each in combinations(names, count)]
    return subsets if turn is None or not subsets else [subsets[turn % len(subsets)]]


def suits_every_subset(truth: Truth, names: Names) -> bool:
    """The case is cheap enough, and has no gradient of zeros, which a kernel could leave out unnoticed."""
    elements = sum(each.numel() for _, each in tensors(truth.arguments, packed=True))
    if len(names) > _MOST_INPUTS or elements * 2 ** len(names) > _MOST_ELEMENTS:
        return False
    wanted = truth.gradients(names)
    return wanted is not None and all(each.values.any() for _, each in wanted.expected)
