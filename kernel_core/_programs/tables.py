"""Rotary tables. `rope` takes each angle once, and most models hold it twice, once for each feature of its pair."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from .._torch import version_of
from .graph import Graph, Node
from .sizes import identical
from .views import indexed, reshape

has_equal_pairs: Callable[[Tensor, bool], bool | None] = lambda table, interleaved: None  # noqa: E731
with suppress(ImportError):  # the core was built without a compiler
    from . import _checks

    has_equal_pairs = _checks.has_equal_pairs

# By the id of a table on an accelerator, where looking makes the host wait: the table, its version, and the answers.
_seen: dict[int, tuple[Any, int | None, dict[bool, bool]]] = {}


def repeats(table: Tensor, interleaved: bool) -> bool:
    """Whether the two features of each pair have the same value."""
    if (answer := has_equal_pairs(table, interleaved)) is not None:
        return answer
    answers: dict[bool, bool] = {}
    if not table.is_cpu:  # the layers of a model share their tables
        version = None if table.is_inference() else version_of(table)
        if (key := id(table)) not in _seen or _seen[key][1] != version:
            _seen[key] = weakref.ref(table, lambda _: _seen.pop(key, None)), version, {}
        answers = _seen[key][2]
        if interleaved not in answers and table.is_cuda and torch.cuda.is_current_stream_capturing():
            return False
    if interleaved not in answers:
        answers[interleaved] = torch.equal(
            *((table[..., ::2], table[..., 1::2]) if interleaved else table.chunk(2, -1))
        )
    return answers[interleaved]


def half_table(graph: Graph, table: Node, interleaved: bool) -> Node | None:
    """Each angle once, if the program or the call's own input shows that it is there twice."""
    if not table.ndim or table.shape[-1] % 2:
        return None
    source = table.args[0] if table.name in ("reshape", "view") else None
    if source and source.ndim and identical(source.shape[-1], table.shape[-1]):
        half = half_table(graph, source, interleaved)
        return half and reshape(graph, half, (*table.shape[:-1], half.shape[-1]))
    if table.name == "repeat_interleave" and interleaved and table.args[1:] == (2, -1):
        return table.args[0]  # type: ignore[no-any-return]
    if table.name == "cat" and not interleaved and table.args[1] == -1 and table.args[0] == table.args[0][:1] * 2:
        return table.args[0][0]  # type: ignore[no-any-return]
    # The table is looked at before the program runs, so no write may come ahead of its use.
    is_steady = table.kind == "input" and not table.requires_grad and not graph.epoch and not table.matrix
    if not is_steady or not graph.fact(repeats, table, interleaved):
        return None
    width = int(table.shape[-1])
    return indexed(graph, table, (..., slice(None, None, 2) if interleaved else slice(width // 2)))
