"""Reading a profile's file. It is data: names in it are only ever compared with those of installed kernels."""

import json
import re
from functools import lru_cache
from itertools import accumulate
from typing import Any, TypeVar

from ..._files import reading
from ..._plugins.records import canonical
from .ranges import from_texts
from .records import Pin, Profile, Section

FORMAT = "kernel-core profile"
VERSION = 1
MAX_BYTES = 4 << 20
MAX_DEPTH = 16

_T = TypeVar("_T")
_NOT_BRACKETS = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[^"\[\]{}]++', re.DOTALL)  # possessive, so linear on any text
_JSON_NAMES = {dict: "an object", list: "a list", str: "a string", bool: "true or false", int: "a whole number"}


def read_profile(path: str, of: str) -> Profile:
    with reading(path, "profile", of) as file:
        return _parsed(path, file.read(MAX_BYTES + 1))


@lru_cache(maxsize=8)
def _parsed(path: str, data: bytes) -> Profile:
    document = _document(data)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'it is JSON of another kind: a profile is an object with "format": "{FORMAT}"')
    version = _field(document, "version", int)
    if version > VERSION:
        raise ValueError(
            f"it has format version {version}, and this kernel-core reads version {VERSION}. "
            "Upgrade kernel-core, or make the profile again"
        )
    if version < 1:
        raise ValueError(f"it has format version {version}, and versions start at 1")
    backends = {
        canonical(name): None if value is None else _typed(value, str, f"backends.{name:.40}")
        for name, value in _field(document, "backends", dict).items()
    }
    devices = enumerate(_field(document, "devices", list))
    return Profile(path, backends, tuple(_section(each, f"devices[{index}]", backends) for index, each in devices))


def _document(data: bytes) -> Any:
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB, the limit for a profile")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ValueError(f"it is binary or cut short: byte {error.start} is not {error.encoding} text") from None
    if not text.strip():
        raise ValueError("it is empty")
    # Before parsing, since the parser recurses.
    depths = [0, *accumulate(1 if each in "[{" else -1 for each in _NOT_BRACKETS.sub("", text))]
    if max(depths) > MAX_DEPTH:
        raise ValueError(f"it is nested deeper than {MAX_DEPTH} levels, the limit for a profile")
    try:
        return json.loads(text, object_pairs_hook=_without_repeats, parse_int=_integer)
    except json.JSONDecodeError as error:
        what = "cut short, or is not JSON" if depths[-1] > 0 else "not JSON"
        raise ValueError(f"it is {what}: {error.msg} (line {error.lineno}, column {error.colno})") from None


def _integer(text: str) -> int | float:
    return int(text) if len(text) < 20 else float(text)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """With a repeated key, as a bad merge leaves, the order of the keys would decide."""
    found = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r:.60} appears twice in one object")
        found[key] = value
    return found


def _typed(value: Any, expected: type[_T], place: str) -> _T:
    if expected is int and type(value) is float and value.is_integer():  # JSON has one type of number
        value = int(value)
    if type(value) is not expected:
        raise ValueError(f"{place} is {json.dumps(value):.60}, expected {_JSON_NAMES[expected]}")
    return value


def _field(record: dict[str, Any], key: str, expected: type[_T], within: str = "") -> _T:
    if key not in record:
        raise ValueError(f'{within or "it"} lacks the key "{key}"')
    return _typed(record[key], expected, f"{within}.{key}" if within else key)


def _section(given: object, place: str, backends: dict[str, str | None]) -> Section:
    record = _typed(given, dict, place)
    choices = enumerate(_field(record, "choices", list, place))
    pins = tuple(_pin(each, f"{place}.choices[{index}]", backends) for index, each in choices)
    return Section(_field(record, "type", str, place).strip().lower(), _field(record, "hardware", str, place), pins)


def _pin(given: object, place: str, backends: dict[str, str | None]) -> Pin:
    record = _typed(given, dict, place)
    op = _field(record, "op", str, place).strip()
    if "::" not in op and not re.fullmatch("[a-z][a-z0-9_]*", op):
        raise ValueError(f"{place}.op is {op!r:.60}, expected an op's name such as 'rms_norm' or 'acme::swish'")
    needs_grad = _typed(record.get("needs_grad", False), bool, f"{place}.needs_grad")
    texts = _field(record, "arguments", dict, place)
    texts = {name: _typed(text, str, f"{place}.arguments.{name:.40}") for name, text in texts.items()}
    try:
        kind, box = from_texts(op, needs_grad, texts)
    except ValueError as error:
        raise ValueError(f"in {place}, {error}") from None
    kernels = tuple(canonical(_typed(each, str, f"{place}.kernels")) for each in _field(record, "kernels", list, place))
    if not kernels or not all(re.fullmatch("[^/]+/[^/]+", each) for each in kernels):
        raise ValueError(f'{place}.kernels is {json.dumps(kernels):.60}, expected ids like ["cpu_simd/avx2"]')
    for backend in (each.partition("/")[0] for each in kernels):
        if backend not in backends:
            raise ValueError(f'{place}.kernels names the backend {backend!r:.60}, which "backends" does not record')
    return Pin(kind, box, kernels, _typed(record.get("example", ""), str, f"{place}.example"))
