"""One call of a module, recorded, matched and made into code."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations
from operator import setitem
from traceback import walk_tb
from typing import Any

import torch

from .. import _cache
from .._calling.autocast import autocast_dtype
from .._ops.op import Op
from .._selection import scope
from .._torch import any_autocast
from . import padding
from .emitting import CLASS, emit
from .functions import Globals
from .graph import Refusal
from .lowering import fuse, lower
from .matching import Matcher
from .proxies import Handle, handle_of
from .reads import Ref, Tier
from .recorder import Recorder
from .saving import arrange_saving, normed_by_torch
from .tensors import Shape
from .views import alias


@dataclass(frozen=True, eq=False)
class Recording:
    bind: Callable[..., Any]
    holds: Callable[[], bool]  # whether the globals and classes are as they were
    refusal: str | None  # why the code must run as written
    ops: tuple[str, ...]
    remark: str  # for the report
    tables: Callable[[], object]  # the dispatcher's, under which it was matched
    scope: object  # its key, kept alive since a state holds only the address


def _escaped(recorder: Recorder, value: Any, seen: set[int]) -> Any:
    """What the program returns or stores, as the generated code can make it."""
    kind, handle = type(value), handle_of(value)
    if kind in (list, dict) or (handle and not handle.ref and not handle.node):
        if id(value) in seen:
            recorder.refuse("keeps an object of its own in two places")
        seen.add(id(value))
    if kind is Shape:
        return torch.Size(map(int, value))
    if kind in (tuple, list):
        return kind([_escaped(recorder, each, seen) for each in value])
    if kind is dict:
        return {recorder.constant(key): _escaped(recorder, each, seen) for key, each in value.items()}
    if handle and handle.node and handle.node.kind == "input" and not handle.ref:  # a view of all of it
        return alias(recorder.graph, handle.node)
    if handle is None or handle.node:
        return recorder.operand(value)
    if handle.ref:
        return handle.ref
    table = handle_of(handle.known.get("own"))
    if table is None:
        recorder.refuse("keeps the attributes of an object that it made")
    return {CLASS: handle.kind, **_escaped(recorder, table.stored, seen)}


def _outputs(recorder: Recorder, result: Any) -> tuple[Any, list[Any]]:
    """The result, and each write as a function and its arguments."""
    seen: set[int] = set()
    writes: list[Any] = []
    for handle in recorder.changed:
        if not handle.node and handle.kind not in (dict, list):
            recorder.refuse(f"changes a {handle.kind.__name__}")
        table = handle_of(handle.known["own"]) if handle.node else handle
        assert table is not None
        for key, stored in table.stored.items():
            value = _escaped(recorder, stored, seen)
            if handle.kind is list:
                writes.append((list.append, handle.ref, value))
            else:
                writes.append((setattr if handle.node else setitem, handle.node or handle.ref, key, value))
    return _escaped(recorder, result, seen), writes


def _may_be_one(one: Handle, other: Handle) -> bool:
    """In another call that passes the guards."""
    if one.kind is not other.kind:
        return False
    if one.node and other.node:
        sizes = zip(one.node.shape, other.node.shape, strict=False)
        return one.node.ndim == other.node.ndim and all(a == b for a, b in sizes if type(a) is int is type(b))
    return one.kind is not tuple or len(one.proxy) == len(other.proxy)


def _require_distinct(recorder: Recorder) -> None:
    """The code may have asked whether two things are one, or have changed one and read the other."""
    reads, everything = recorder.reads, recorder.handles.values()
    tables = {handle_of(each.known.get("own")) for each in everything}  # which are as distinct as their objects
    refs = {each: each.ref for each in everything if each.ref and (each not in tables or each in recorder.changed)}
    given = [each for each, ref in refs.items() if ref.tier == Tier.GIVEN and ref.text != "args"]
    kinds = {each.kind for each, ref in refs.items() if ref.tier}
    steady = [each for each, ref in refs.items() if each.kind in kinds and ref.tier < Tier.GIVEN]
    ids = reads.let(f"set(map(id, [{', '.join(refs[each].text for each in steady)}]))", Tier.HELD).text
    reads.require(f"len({ids}) == {len(steady)}", Tier.HELD)
    for one in given:
        if any(_may_be_one(one, other) for other in steady):
            reads.require(f"id({refs[one].text}) not in {ids}", Tier.GIVEN)
    for one, other in combinations(given, 2):
        if _may_be_one(one, other):
            reads.require(f"{refs[one].text} is not {refs[other].text}", Tier.GIVEN)


def run_recorded(recorder: Recorder, work: Callable[[], Any]) -> str | None:
    """Gives the recorder's graph its outputs; or says why the code cannot be replayed."""
    try:
        result = work()
        recorder.finish()
        recorder.graph.outputs = _outputs(recorder, result)
    except Refusal:
        pass
    except Exception as error:
        *_, (frame, _) = walk_tb(error.__traceback__)
        if isinstance(error, OSError) and type(frame.f_globals) is not Globals:  # a signal handler's timeout
            raise
        message = str(error).partition("\n")[0]
        recorder.refusal = recorder.refusal or f"it raised {type(error).__name__} while it was recorded: {message:.100}"
    return recorder.refusal


def record(
    function: Callable[..., Any], module: object, args: tuple[Any, ...], kwargs: dict[str, Any], unpadded: bool = False
) -> Recording:
    """Of `function(module, *args, **kwargs)`. `unpadded` lets the program skip masked positions."""
    recorder, tables = Recorder(), _cache.tables
    reads, graph = recorder.reads, recorder.graph

    def work() -> Any:
        dtypes = [reads.constant(each).text for each in (torch.get_default_dtype, torch.get_default_dtype())]
        reads.require("{}() is {}".format(*dtypes), Tier.GIVEN)
        reads.require(f"[*kwargs] == {reads.constant([*kwargs]).text}", Tier.GIVEN)
        own = recorder.wrap(module, Ref("module", Tier.HELD))
        given = recorder.wrap(args, Ref("args", Tier.GIVEN))
        named = {name: recorder.wrap(each, reads.let(f"kwargs[{name!r}]", Tier.GIVEN)) for name, each in kwargs.items()}
        return recorder.fixed(function)(own, *given, **named)

    refusal = run_recorded(recorder, work)
    inputs, remark = recorder.inputs, ""
    if refusal is None:
        matcher, normed = Matcher(graph), normed_by_torch(graph)
        lower(matcher)
        remark = padding.drop_padding(matcher) if unpadded else ""
        fuse(matcher)
        arrange_saving(graph, normed)
        _require_distinct(recorder)
        if refusal := padding.misfit(graph):
            graph.sizes.guards.clear()
    for kind in {each.device.type for each in inputs} if any_autocast() else ():
        asked = f"{reads.constant(autocast_dtype).text}({kind!r})"
        reads.require(f"{asked} is {reads.constant(autocast_dtype(kind)).text}", Tier.GIVEN)
    bind = emit(graph, reads, inputs, refused=refusal is not None)
    names = (each.name for each in graph.nodes if isinstance(each.fn, Op) or each.name == "attention")
    ops = () if refusal else tuple(dict.fromkeys(names))
    recorder.release()
    return Recording(bind, reads.fixed.checker(), refusal, ops, remark, weakref.ref(tables), scope.current_key())
