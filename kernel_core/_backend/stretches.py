"""Dynamo's graph in stretches that the recorder can follow, each matched as a layer is. What lies between stays."""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import fx

from .._programs.graph import Graph, Refusal
from .._programs.lowering import fuse, lower
from .._programs.matching import Matcher
from .reading import Reader, Symbols

_LONGEST = 200  # calls. Matching takes time in the square of a program's length


class Stretch(NamedTuple):
    """`graph.outputs` has the value of each of the `results`: its calls that later ones use."""

    calls: Sequence[fx.Node]
    results: list[fx.Node]
    graph: Graph


def matched_stretches(whole: fx.Graph, symbols: Symbols) -> list[Stretch]:
    """Those in which an op was found. A float that no op takes, such as a temperature, is left dynamic."""
    found = _matched(whole, symbols)
    ops = [node for each in found for node in each.graph.nodes if node.kind == "op"]
    taken = {each for op in ops for each in op.kwargs.values() if type(each) is float}
    needed = {call: number for call, number in symbols.numbers.items() if number.node.hint in taken}
    if len(needed) == len(symbols.numbers):
        return found
    symbols.numbers = needed
    return _matched(whole, symbols)


def _matched(whole: fx.Graph, symbols: Symbols) -> list[Stretch]:
    found, last_write = [], next(filter(_writes, reversed(whole.nodes)), None)
    for calls, gradients in _runs(whole, symbols):
        with torch.set_grad_enabled(gradients):
            reader = _read(calls, symbols)
            inside = set(calls)
            results = [each for each in calls if not inside.issuperset(each.users)]
            try:
                graph = reader.finished(results)
            except Refusal:
                continue
            graph.is_written_later = last_write is not None and last_write > calls[-1]
            lower(matcher := Matcher(graph))
            fuse(matcher)
        if any(each.kind == "op" for each in graph.nodes):
            found.append(Stretch(calls, results, graph))
    return found


def _writes(call: fx.Node) -> bool:
    name = getattr(call.target, "__name__", str(call.target))
    is_in_place = re.fullmatch(r"setitem|i(add|sub|mul|truediv)|.*[^_]_(\.\w+)?", name) or call.kwargs.keys() & {
        "out",
        "inplace",
    }
    return call.op.startswith("call") and bool(is_in_place)


def _read(calls: Sequence[fx.Node], symbols: Symbols) -> Reader:
    """As far as it can be."""
    reader = Reader(symbols)
    for call in calls:
        if not reader.read(call):
            break
    return reader


def _runs(whole: fx.Graph, symbols: Symbols) -> Iterator[tuple[list[fx.Node], bool]]:
    """Each with its grad mode."""
    calls, gradients = [each for each in whole.nodes if each.op.startswith("call")], torch.is_grad_enabled()
    crossing, start = _crossing(calls), 0
    while start < len(calls):
        with torch.set_grad_enabled(gradients):
            end = start + _read(calls[start : start + _LONGEST], symbols).count
        if end - start == _LONGEST:  # between two layers, fewest values are in use
            end = min(range(end, start + _LONGEST // 2, -1), key=crossing.__getitem__)
        if end > start:
            yield calls[start:end], gradients
        elif getattr(calls[start].target, "__name__", None) == "_set_grad_enabled":
            gradients = bool(calls[start].args[0])
        start = max(end, start + 1)


def _crossing(calls: list[fx.Node]) -> list[int]:
    """For a cut ahead of each call, and after the last: how many earlier calls' results are still to be used."""
    places: dict[Any, int] = {each: index for index, each in enumerate(calls)}
    changes = [0] * (len(calls) + 2)
    for index, call in enumerate(calls):
        changes[index + 1] += 1
        changes[1 + max((places.get(user, len(calls)) for user in call.users), default=index)] -= 1
    return list(accumulate(changes))
