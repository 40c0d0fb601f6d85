"""The calls of a workload, gathered into cases, and the pins that cover them."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from .._ops.op import Op
from .._plugins.call import Call
from .ranges import ENDLESS, Box, Kind, Sizes, box_around, classify
from .records import Pin, Section, hardware_of

_RECENT = 32  # sizes remembered for each kind: enough for the differing layers of one step of a model

Dimensions = frozenset[int]  # positions among a kind's sizes


class Case(NamedTuple):
    """Calls that a profile does not tell apart."""

    device_type: str
    hardware: str
    kind: Kind
    box: Box


class Workload:
    """Notes which dimensions grow by one from call to call, as a length does in decoding."""

    def __init__(self) -> None:
        self._recent: dict[Kind, deque[tuple[Sizes, Dimensions]]] = {}
        self._growing: dict[Case, Dimensions] = {}

    def case_of(self, op: Op, call: Call) -> Case:
        kind, sizes = classify(op, call)
        case = Case(call.device.type, hardware_of(call.device), kind, box_around(sizes))
        recent = self._recent.setdefault(kind, deque(maxlen=_RECENT))
        if all(sizes != earlier for earlier, _ in recent):
            grown: Dimensions = frozenset()
            for earlier, grown_before in reversed(recent):
                if all(0 <= now - then <= 1 for now, then in zip(sizes, earlier, strict=True)):
                    grown = frozenset(index for index, size in enumerate(sizes) if size != earlier[index])
                    if grown == grown_before:  # one step may be chance
                        self._growing[case] = grown
                    break
            recent.append((sizes, grown))
        return case

    def sections(self, choices: Mapping[Case, tuple[tuple[str, ...], str]]) -> list[Section]:
        """`choices` has each case's kernels and example."""
        groups: dict[tuple[str, str, Kind], list[Case]] = {}
        for case in sorted(choices):
            groups.setdefault(case[:3], []).append(case)
        pins: dict[tuple[str, str], list[Pin]] = {}
        for (device_type, hardware, kind), cases in groups.items():
            boxes = {case: case.box for case in cases}
            for series, dimensions in self._series(cases):
                boxes |= _spread(series, dimensions, others=[each.box for each in cases if each not in series])
            pins.setdefault((device_type, hardware), []).extend(
                Pin(kind, box, *choices[case]) for case, box in boxes.items()
            )
        return [Section(*device, tuple(each)) for device, each in pins.items()]

    def _series(self, cases: list[Case]) -> Iterator[tuple[list[Case], Dimensions]]:
        """The cases, of one kind, that differ only in dimensions that grew."""
        left = cases
        for case, dimensions in sorted(self._growing.items(), key=lambda each: each[0]):
            if left and case[:3] == left[0][:3]:
                fixed = [index for index in range(len(case.box.low)) if index not in dimensions]
                series = [each for each in left if all(each.box.low[n] == case.box.low[n] for n in fixed)]
                left = [each for each in left if each not in series]
                yield series, dimensions


def _spread(series: list[Case], dimensions: Dimensions, others: list[Box]) -> dict[Case, Box]:
    """Stretch a series over every length: each case up to the next, the first down to 1 and the last without end.

    No box grows into that of another case, so every call that was seen keeps its own pin.
    """
    boxes = {}
    for case in series:
        low, high = list(case.box.low), list(case.box.high)
        for index in dimensions:
            starts = [each.box.low[index] for each in series]
            low[index] = min(low[index], 1) if low[index] == min(starts) else low[index]
            high[index] = min((start - 1 for start in starts if start > high[index]), default=ENDLESS)
        for box in (Box(tuple(low), tuple(high)), Box(case.box.low, tuple(high))):
            if not any(map(box.meets, others)):
                boxes[case] = box
                break
    return boxes
