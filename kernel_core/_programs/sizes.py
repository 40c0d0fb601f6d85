"""Symbolic integers. Whatever Python learns about one becomes a guard, so a program serves all sizes that pass."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable
from math import prod
from typing import Any, NamedTuple

# A polynomial: the coefficient of each product of symbols. A symbol's name is the Python expression for its value.
Terms = dict[tuple[str, ...], int]
Mark = tuple[dict[str, int], dict[str, bool]]

_COMPARISONS = {"==": operator.eq, "<": operator.lt}
_LONGEST_NAME = 400  # in a loop, each quotient's name may hold the last one's twice


class Symbol(NamedTuple):
    hint: int  # its value in the call that is being recorded
    least: int | None = None
    # An attribute of the module. Like layers may differ in it while it is only compared, passed on or used as a key.
    is_setting: bool = False
    # Of a size that no rule gives: the symbols that decide it. They are pinned as soon as it matters.
    sources: frozenset[str] = frozenset()


class Sizes:
    """The symbols of one recording, and what it has assumed of them."""

    def __init__(self) -> None:
        self.symbols: dict[str, Symbol] = {}
        self.pins: dict[str, int] = {}
        self.guards: dict[str, bool] = {}  # each expression that must hold, and whether it names only settings
        self.asked: set[str] = set()  # compared or pinned, whether or not that needed a guard
        self.incidental: set[str] = set()  # the guards that no comparison asked for
        # What `id` gave. These stay symbolic as keys, so the recorder compares them with all that they may equal.
        self.addresses: set[str] = set()

    def new(self, name: str, symbol: Symbol) -> "Size":
        self.symbols[name] = symbol
        return Size(self, {(name,): 1})

    def decided_by(self, hint: int, sizes: Iterable[Any]) -> Any:
        sources = frozenset(name for each in sizes for name in names_in(each))
        return self.new(f"unknown{len(self.symbols)}", Symbol(hint, 0, sources=sources)) if sources else hint

    def mark(self) -> Mark:
        return self.pins.copy(), self.guards.copy()

    def undo(self, mark: Mark) -> None:
        self.pins, self.guards = mark[0].copy(), mark[1].copy()

    def pin(self, name: str) -> None:
        if name not in self.pins:
            symbol = self.symbols[name]
            self.pins[name] = symbol.hint
            self.asked.add(name)
            for source in symbol.sources:
                self.pin(source)
            if not symbol.sources:
                self.guards[f"{name} == {symbol.hint}"] = symbol.is_setting

    def compare(self, left: Any, sign: str, right: Any) -> bool:
        terms = self._sum(self.terms(left), self.terms(right), -1)
        names = {name for product in terms for name in product}
        self.asked |= names
        answer: bool = _COMPARISONS[sign](self._at(terms, "hint"), 0)
        if not names or self._is_decided(terms, sign):
            return answer
        if unknown := [name for name in names if self.symbols[name].sources]:
            for name in unknown:
                self.pin(name)
            return self.compare(left, sign, right)
        common = set.intersection(*map(set, terms))
        rest = names - {name for name in common if self.symbols[name].least}
        if sign == "==" and answer and len(rest) == 1 and all(len(set(each)) == len(each) for each in terms):
            self.pin(rest.pop())
        else:
            guard = f"{'' if answer else 'not '}{_text(terms)} {sign} 0"
            self.guards[guard] = all(self.symbols[name].is_setting for name in names)
        return answer

    def _is_decided(self, terms: Terms, sign: str) -> bool:
        """Whether the symbols' least values settle it."""
        if any(self.symbols[name].least is None for product in terms for name in product):
            return False
        slopes, edge = {each > 0 for product, each in terms.items() if product}, self._at(terms, "least")
        if slopes == {True}:
            return edge > 0 or (edge == 0 and sign == "<")
        return slopes == {False} and edge < 0

    def _at(self, terms: Terms, field: str) -> int:
        symbols = self.symbols
        return sum(each * prod(getattr(symbols[name], field) for name in product) for product, each in terms.items())

    def terms(self, value: Any) -> Terms:
        if type(value) is not Size:
            return {(): int(value)} if value else {}
        if not any(name in self.pins for product in value.terms for name in product):
            return value.terms
        terms: Terms = defaultdict(int)
        for product, each in value.terms.items():
            free = tuple(name for name in product if name not in self.pins)
            terms[free] += each * prod(self.pins.get(name, 1) for name in product)
        return {product: each for product, each in terms.items() if each}

    def value(self, terms: Terms) -> Any:
        return Size(self, terms) if any(terms) else terms.get((), 0)

    @staticmethod
    def _sum(left: Terms, right: Terms, sign: int) -> Terms:
        terms = {product: left.get(product, 0) + sign * right.get(product, 0) for product in left | right}
        return {product: each for product, each in terms.items() if each}

    def add(self, left: Any, right: Any) -> Any:
        return self.value(self._sum(self.terms(left), self.terms(right), 1))

    def sub(self, left: Any, right: Any) -> Any:
        return self.value(self._sum(self.terms(left), self.terms(right), -1))

    def mul(self, left: Any, right: Any) -> Any:
        terms: Terms = {}
        for first, a in self.terms(left).items():
            terms = self._sum(terms, {tuple(sorted(first + other)): a * b for other, b in self.terms(right).items()}, 1)
        return self.value(terms)

    def floordiv(self, left: Any, right: Any) -> Any:
        if not right:
            raise ZeroDivisionError("integer division or modulo by zero")
        above, below, quotient = self.terms(left), self.terms(right), hint(left) // hint(right)
        if not any(above) and not any(below):
            return quotient
        if len(below) == 1:
            ((names, divisor),) = below.items()
            divides = all(
                each % divisor == 0 and all(product.count(name) >= names.count(name) for name in names)
                for product, each in above.items()
            )
            if divides and all(self.symbols[name].least for name in names):
                return self.value({_without(product, names): each // divisor for product, each in above.items()})
        name = f"(({text(left)}) // ({text(right)}))"
        return self.new(name, Symbol(quotient)) if len(name) < _LONGEST_NAME else int(left) // int(right)

    def mod(self, left: Any, right: Any) -> Any:
        return self.sub(left, self.mul(self.floordiv(left, right), right))


def _without(product: tuple[str, ...], names: tuple[str, ...]) -> tuple[str, ...]:
    rest = list(product)
    for name in names:
        rest.remove(name)
    return tuple(rest)


def _text(terms: Terms) -> str:
    parts = (" * ".join(([] if each == 1 and product else [str(each)]) + [*product]) for product, each in terms.items())
    return " + ".join(parts) or "0"


def _arithmetic(name: str, reflected: bool) -> Callable[["Size", Any], Any]:
    def method(self: "Size", other: Any) -> Any:
        if type(other) not in (int, bool, Size) and not issubclass(type(other), float):
            return NotImplemented
        operands = [as_size(other), as_size(self)] if reflected else [as_size(self), as_size(other)]
        if hasattr(Sizes, name) and not issubclass(type(other), float):
            return getattr(self.sizes, name)(*operands)
        return getattr(operator, f"__{name}__")(*(int(each) if type(each) is Size else each for each in operands))

    return method


def _comparison(sign: str, swapped: bool, negated: bool) -> Callable[["Size", Any], Any]:
    def method(self: "Size", other: Any) -> Any:
        if issubclass(type(other), float):
            return negated != _COMPARISONS[sign](*((other, int(self)) if swapped else (int(self), other)))
        if type(other) is not Size and not issubclass(type(other), int):
            return NotImplemented
        left, right = (other, self) if swapped else (self, other)
        return negated != self.sizes.compare(left, sign, right)

    return method


class Size:
    """Stands for an `int`. It is no subclass of that, since Python would then read its value without asking."""

    __slots__ = ("sizes", "terms")

    def __init__(self, sizes: Sizes, terms: Terms) -> None:
        self.sizes, self.terms = sizes, terms

    def __index__(self) -> int:
        for name in names_in(self):
            self.sizes.pin(name)
            self.sizes.incidental.add(f"{name} == {self.sizes.pins[name]}")
        return int(hint(self))

    def __hash__(self) -> int:
        return hash(hint(self) if _text(self.terms) in self.sizes.addresses else int(self))

    def __bool__(self) -> bool:
        return not self.sizes.compare(self, "==", 0)

    def __neg__(self) -> Any:
        return self.sizes.sub(0, as_size(self))

    def __getattr__(self, name: str) -> Any:
        return getattr(int(self), name) if hasattr(int, name) else object.__getattribute__(self, name)


def _pinning(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(operator.index(self), name)(*args)


for _name in "add sub mul floordiv mod truediv pow and or xor lshift rshift".split():  # noqa: SIM905
    setattr(Size, f"__{_name}__", _arithmetic(_name, False))
    setattr(Size, f"__r{_name}__", _arithmetic(_name, True))
for _name in "int float str repr format abs pos invert round ceil floor trunc divmod".split():  # noqa: SIM905
    setattr(Size, f"__{_name}__", _pinning(f"__{_name}__"))
for _name, _form in dict(
    eq=("==", False, False),
    ne=("==", False, True),
    lt=("<", False, False),
    ge=("<", False, True),
    gt=("<", True, False),
    le=("<", True, True),
).items():
    setattr(Size, f"__{_name}__", _comparison(*_form))


def names_in(value: Any) -> set[str]:
    return {name for product in value.sizes.terms(value) for name in product} if type(value) is Size else set()


def hint(value: Any) -> Any:
    """The value in the call that is being recorded, with no guard. Anything but a size is itself."""
    return value.sizes._at(value.terms, "hint") if type(value) is Size else value


def settled(value: Any) -> Any:
    """An `int`, if all of its symbols have been pinned."""
    return value.sizes.value(value.sizes.terms(value)) if type(value) is Size else value


def as_size(value: Any) -> Any:
    """A setting that enters arithmetic or a torch call is part of the program, and so a constant."""
    is_setting = any(value.sizes.symbols[name].is_setting for name in names_in(value))
    return int(value) if is_setting else settled(value)


def is_unknown(value: Any) -> bool:
    return any(value.sizes.symbols[name].sources for name in names_in(value))


def exceeds_one(value: Any) -> bool:
    """For all sizes, and with no guard."""
    if type(value := settled(value)) is not Size:
        return bool(value > 1)
    return hint(value) > 1 and value.sizes._is_decided(Sizes._sum(value.terms, {(): 1}, -1), "==")


def identical(left: Any, right: Any) -> bool:
    """Equal for all sizes, with no guard."""
    sizes = left.sizes if type(left) is Size else right.sizes if type(right) is Size else None
    return bool(left == right) if sizes is None else sizes.terms(left) == sizes.terms(right)


def text(value: Any) -> str:
    """The Python expression that gives it."""
    if type(value) is not Size:
        return str(value)
    for name in names_in(value):
        if value.sizes.symbols[name].sources:
            value.sizes.pin(name)
    return _text(value.sizes.terms(value))
