"""All that recorded code read, as Python that reads it again and compares.

What is *fixed* was reached from globals and classes, and what is *held* from the module. Both are read once, and then
watched. What is *given* came with the call, or is a tensor, and is read on every call: a program keeps no tensor alive.
"""

import gc
from collections.abc import Callable
from enum import IntEnum
from math import isfinite
from typing import Any, NamedTuple

from .watch import ABSENT, Watch, contents, field


class Tier(IntEnum):
    FIXED = 0
    HELD = 1
    GIVEN = 2


class Ref(NamedTuple):
    """A variable or a constant of the generated code."""

    text: str
    tier: Tier


def is_immutable(kind: type) -> bool:
    return bool(kind.__flags__ & 1 << 8)  # Py_TPFLAGS_IMMUTABLETYPE


# How a call reads each kind again. `Watch` has a method of each name.
_READERS: dict[str, tuple[Callable[..., Any], str]] = {
    "entry": (lambda table, key: dict.get(table, key, ABSENT), "entry({}, {}, ABSENT)"),
    "item": (lambda items, index: contents(items)[index], "item({}, {})"),
    "field": (field, "field({}, {})"),
    "length": (len, "len({})"),
    "contents": (contents, "contents({})"),
}


class Reads:
    def __init__(self) -> None:
        self.names: dict[str, Any] = dict(
            ABSENT=ABSENT, entry=dict.get, item=list.__getitem__, field=field, contents=contents
        )
        self.fixed = Watch()
        self.lines: dict[Tier, dict[str, None]] = {Tier.HELD: {}, Tier.GIVEN: {}}
        self._constants: dict[int, Ref] = {}
        self._variables: dict[str, Ref] = {}
        self._found: dict[tuple[type, str, type | None], Any] = {}

    def constant(self, value: Any) -> Ref:
        if value is None or type(value) in (bool, int, str) or (type(value) is float and isfinite(value)):
            return Ref(repr(value), Tier.FIXED)
        if id(value) not in self._constants:
            self._constants[id(value)] = ref = Ref(f"c{len(self._constants)}", Tier.FIXED)
            self.names[ref.text] = value
        return self._constants[id(value)]

    def let(self, expression: str, tier: Tier) -> Ref:
        if expression not in self._variables:
            self._variables[expression] = ref = Ref(f"v{len(self._variables)}", tier)
            self.lines[tier][f"{ref.text} = {expression}"] = None
        return self._variables[expression]

    def require(self, condition: str, tier: Tier) -> None:
        if tier:
            self.lines[tier][f"if not ({condition}): return"] = None

    def read(self, kind: str, owner: Any, ref: Ref, *key: tuple[Any, Ref], fresh: Callable[[Any], bool]) -> Any:
        """The value and its variable. `fresh` says which values must be read anew on every call."""
        reader, expression = _READERS[kind]
        keys, refs = [each for each, _ in key], [ref, *(each for _, each in key)]
        value = reader(owner, *keys)
        tier = Tier.GIVEN if fresh(value) else max(each.tier for each in refs)
        if tier == Tier.FIXED:
            getattr(self.fixed, kind)(owner, *keys)
            return value, self.constant(value)
        texts = [each.text for each in refs]
        if tier == Tier.HELD:
            expression = f"watch.{kind}({', '.join(['{}'] * len(texts))})"
        elif kind == "entry" and type(owner) is dict:
            expression = "{}.get({}, ABSENT)"
        elif kind == "item" and type(owner) is list:
            expression = "{}[{}]"
        return value, self.let(expression.format(*texts), tier)

    def part(self, value: Any, ref: Ref, expression: str) -> Ref:
        """The variable for what cannot change while its owner stays the same, such as a tuple's item."""
        return self.let(ref.text + expression, ref.tier) if ref.tier else self.constant(value)

    def lookup(self, kind: type, name: str, after: type | None = None) -> Any:
        """What the class or one of its bases has under that name; with `after`, as `super` would find it."""
        if (kind, name, after) not in self._found:
            bases = kind.__mro__ if is_immutable(kind) else self.fixed.field(kind, "__mro__")
            found = ABSENT
            for base in bases[bases.index(after) + 1 :] if after else bases:
                if is_immutable(base):
                    found = vars(base).get(name, ABSENT)
                else:
                    found = self.fixed.entry(gc.get_referents(vars(base))[0], name)  # the dict behind the proxy
                if found is not ABSENT:
                    break
            self._found[kind, name, after] = found
        return self._found[kind, name, after]
