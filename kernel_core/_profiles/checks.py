"""A profile's entries held against the ops that they name: one that no call could match is a mistake."""

import re
from collections.abc import Iterable
from dataclasses import replace
from difflib import get_close_matches

import torch

from .._errors import did_you_mean
from .._ops.op import OPS, Op
from .._ops.parameters import REQUIRED, Parameter
from .._specs import dtype_name
from .ranges import Box, literal
from .records import Pin

_DTYPES = {each for each in vars(torch).values() if isinstance(each, torch.dtype)}
_FORMS = {
    "tensor": "a tensor such as 'float32[1, 33..64]'",
    "quantized": "a quantized weight such as 'int4/32[33..64, 33..64]'",
    "float": "'float', which stands for any value",
    "int": "a range such as 'int[5..8]'",
    "bool": "True or False",
    "str": "a string in single quotes",
    "dtype": "a dtype such as torch.float16",
}


def check_op_name(name: str, place: str) -> None:
    """An outsider's op may be defined later, or by another program."""
    if name not in OPS and not re.fullmatch(r"\w+::\w+", name):
        expected = "an op's name such as 'rms_norm' or 'acme::swish'"
        raise ValueError(f"{place} is {name!r:.60}, expected {expected}.{did_you_mean(name.lower(), OPS)}")


def resembles(name: str, known: Iterable[str]) -> str | None:
    """The known name of which this one is probably a misspelling."""
    return next(iter(get_close_matches(name, sorted(known), n=1, cutoff=0.8)), None)


def fitted(pin: Pin, op: Op) -> Pin:
    """The pin without arguments that are at their defaults, as calls are; `ValueError` for one that the op refuses."""
    parameters = {each.name: each for each in op.parameters}
    ranges = iter(zip(*pin.box, strict=True))
    arguments, sizes = [], []
    for argument in pin.kind.arguments:
        name, what, count, layout = argument
        own = [next(ranges) for _ in range(count)]
        stem, dot, index = name.partition(".")
        if stem not in parameters:
            hint = f"it takes {', '.join(parameters)}.{did_you_mean(stem, parameters)}"
            raise ValueError(f"in {pin.place}, {op.name} has no argument {name!r:.40}; {hint}")
        parameter = parameters[stem]
        if not dot and _is_default(parameter, what, own):
            continue
        if not dot and count < 0 and ((what == "None" and parameter.nullable) or (what == "()" and parameter.many)):
            expected = None
        elif parameter.many != bool(dot) or (dot and not index.isdecimal()):
            expected = f"one entry for each item, from '{stem}.0'" if parameter.many else f"the name '{stem}'"
        else:
            expected = _expected(parameter, what, count, layout)
        if expected:
            came = f"{what}{'[...]' * (count >= 0)} {layout}".rstrip()
            raise ValueError(f"in {pin.place}, argument {name!r:.40} of {op.name} is {came!r:.60}, expected {expected}")
        arguments.append(argument)
        sizes += own
    given = {name.partition(".")[0] for name, *_ in arguments}
    for parameter in op.parameters:
        if parameter.default is REQUIRED and parameter.name not in given:
            raise ValueError(f"{pin.place} lacks the argument '{parameter.name}', which every call of {op.name} has")
    box = Box(tuple(low for low, _ in sizes), tuple(high for _, high in sizes))
    return replace(pin, kind=pin.kind._replace(arguments=tuple(arguments)), box=box)


def _is_default(parameter: Parameter, what: str, ranges: list[tuple[int, int]]) -> bool:
    default = parameter.default
    if type(default) is int and parameter.kind == "int":
        return what == "int" and ranges == [(default, default)]
    return default is not REQUIRED and not ranges and what == literal(default)


def _expected(parameter: Parameter, what: str, count: int, layout: str) -> str | None:
    """None if a call can have such a value."""
    kind, allowed = parameter.kind, parameter.allowed
    if parameter.takes_quantized and (kind == "quantized" or "/" in what):
        is_matrix = re.fullmatch("int[48]/[1-9][0-9]*", what) and count == 2
        return None if is_matrix and layout in ("", "frozen") else _FORMS["quantized"]
    if kind == "tensor" and count >= 0:
        dtypes = sorted(map(dtype_name, allowed or _DTYPES))
        if what not in dtypes:
            return f"one of {', '.join(dtypes)}" if allowed else f"a dtype's name.{did_you_mean(what, dtypes)}"
        return None if layout in ("", "strided", "frozen") else "'strided', 'frozen' or nothing after the sizes"
    if kind in ("str", "bool") and allowed:
        choices = [literal(each) for each in allowed]
        return None if what in choices and count < 0 else " or ".join(choices)
    fits = {
        "float": what == "float",
        "int": what == "int",
        "bool": what in ("True", "False"),
        "str": len(what) > 1 and what[0] == what[-1] == "'",
        "dtype": what in map(str, _DTYPES),
    }
    return None if fits.get(kind) and count == (1 if kind == "int" else -1) and not layout else _FORMS[kind]
