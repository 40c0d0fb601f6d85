"""What a function does without asking a proxy, so that only its instructions tell."""

import dis
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from types import CodeType

_UNSEEN = {
    **dict.fromkeys(("STORE_GLOBAL", "DELETE_GLOBAL"), "assigns to a global"),
    **dict.fromkeys(("MATCH_CLASS", "MATCH_MAPPING", "MATCH_SEQUENCE"), "matches a structure"),
    "LOAD_BUILD_CLASS": "defines a class",
}
_CELL_WRITES = {"STORE_DEREF", "DELETE_DEREF"}


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if type(each) is CodeType:
            yield from _codes(each)


def _names(code: CodeType) -> list[str]:
    return [dis.opname[each] for each in code.co_code[::2]]


@lru_cache(maxsize=1024)
def what_goes_unseen(code: CodeType) -> str | None:
    used = {name for inner in _codes(code) for name in _names(inner)}
    if code.co_freevars and used & _CELL_WRITES:
        instructions = (each for inner in _codes(code) for each in dis.get_instructions(inner))
        if any(each.opname in _CELL_WRITES and each.argval in code.co_freevars for each in instructions):
            return "assigns to a variable of an enclosing function"
    return next((reason for name, reason in _UNSEEN.items() if name in used), None)


@lru_cache(maxsize=1024)
def caught_by(code: CodeType) -> frozenset[str]:
    """The class that each `except` clause names. It is "" for a clause that names none or many, and for `suppress`."""
    found = {""} if "suppress" in code.co_names else set()
    for before, each in pairwise(dis.get_instructions(code)) if "PUSH_EXC_INFO" in _names(code) else ():
        if each.opname == "CHECK_EXC_MATCH" or (before.opname, each.opname) == ("PUSH_EXC_INFO", "POP_TOP"):
            found.add(before.argval if before.opname == "LOAD_GLOBAL" else "")
    return frozenset(found)


@lru_cache(maxsize=1024)
def identifies(code: CodeType) -> bool:
    """Whether it asks if one variable `is` another."""
    return any(name == "IS_OP" and before.startswith("LOAD_FAST") for before, name in pairwise(_names(code)))
