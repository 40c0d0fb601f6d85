"""Reading a profile's file. It is data: names in it are only ever compared with those of installed kernels."""

import json
import re
from collections.abc import Collection
from functools import lru_cache
from typing import Any, TypeVar

from .._errors import ArgumentError
from .._files import reading
from .._ops.op import OPS
from .._plugins.records import PARTS, RESERVED, backend_of, canonical
from .._plugins.registry import plugins
from .._specs import is_device_type
from .checks import check_op_name, fitted, resembles
from .ranges import from_texts
from .records import Pin, Profile, Section

FORMAT = "kernel-core profile"
# Version 2 adds "rejected". A reader of version 1 would pass over that key and run those kernels, so it must refuse.
VERSION = 2
MAX_BYTES = 4 << 20

_T = TypeVar("_T")
_JSON_NAMES = {dict: "an object", list: "a list", str: "a string", bool: "true or false", int: "a whole number"}


def read_profile(path: str, of: str) -> Profile:
    with reading(path, "profile", of) as file:
        return _parsed(path, file.read(MAX_BYTES + 1))


def rejected_at(path: str) -> dict[str, dict[str, str]]:
    """What the profile that is about to be replaced rejects, even if its choices no longer read."""
    try:
        with reading(path, "profile", "tune") as file:
            return _rejected(_document(file.read(MAX_BYTES + 1)))
    except ArgumentError:
        return {}


@lru_cache(maxsize=8)
def _parsed(path: str, data: bytes) -> Profile:
    document = _document(data)
    version = _field(document, "version", int)
    if version > VERSION:
        raise ValueError(
            f"it has format version {version}, and this kernel-core reads up to version {VERSION}. "
            "Upgrade kernel-core, or make the profile again"
        )
    if version < 1:
        raise ValueError(f"it has format version {version}, and versions start at 1")
    backends = {
        canonical(name): None if value is None else _typed(value, str, f"backends.{name:.40}")
        for name, value in _field(document, "backends", dict).items()
    }
    pins: dict[tuple[str, str], list[Pin]] = {}  # sections for one device, as a merge of two files leaves, add up
    for index, given in enumerate(_field(document, "devices", list)):
        section = _section(given, f"devices[{index}]", backends)
        pins.setdefault((section.device_type, section.hardware), []).extend(section.pins)
    _check_keys(document, ("format", "version", "made_with", "backends", "rejected", "devices"), "it")
    sections = tuple(Section(*device, _without_rivals(each)) for device, each in pins.items())
    return Profile(path, backends, sections, _rejected(document))


def _document(data: bytes) -> dict[str, Any]:
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB, the limit for a profile")
    try:
        document = json.loads(data, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise ValueError(f"it is cut short, or is not JSON: {error}" if data.strip() else "it is empty") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"it is binary or cut short: {error}") from None
    except RecursionError:
        raise ValueError("it is nested too deeply for a profile") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'it is JSON of another kind: a profile is an object with "format": "{FORMAT}"')
    return document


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
        came = _JSON_NAMES[type(value)] if isinstance(value, (dict, list)) else json.dumps(value)
        raise ValueError(f"{place} is {came:.60}, expected {_JSON_NAMES[expected]}")
    return value


def _field(record: dict[str, Any], key: str, expected: type[_T], within: str = "") -> _T:
    if key not in record:
        raise ValueError(f'{within or "it"} lacks the key "{key}"')
    return _typed(record[key], expected, f"{within}.{key}" if within else key)


def _check_keys(record: dict[str, Any], known: Collection[str], place: str) -> None:
    """Other keys are notes, or a later release's, unless one looks like a key that the record lacks."""
    lacking = [key for key in known if key not in record]
    for key in record:
        if key not in known:
            spelt = canonical(key)
            if meant := resembles("needs_grad" if spelt.endswith("grad") else spelt, lacking):
                raise ValueError(f'{place} has the key {key!r:.40}. Did you mean "{meant}"?')


def _rejected(document: dict[str, Any]) -> dict[str, dict[str, str]]:
    rejected: dict[str, dict[str, str]] = {}
    for op, faults in _typed(document.get("rejected", {}), dict, "rejected").items():
        check_op_name(op, "a key of rejected")
        for kernel, fault in _typed(faults, dict, f"rejected.{op}").items():
            if not _is_id(kernel):
                raise ValueError(f'rejected.{op} has the key {kernel!r:.60}, expected an id like "cpu_simd/avx2"')
            rejected.setdefault(op, {})[canonical(kernel)] = _typed(fault, str, f"rejected.{op}.{kernel:.60}")
    return rejected


def _is_id(kernel: str) -> bool:
    return kernel == PARTS or re.fullmatch("[^/]+/[^/]+", kernel) is not None


def _without_rivals(pins: list[Pin]) -> tuple[Pin, ...]:
    first: dict[object, Pin] = {}
    for pin in pins:
        earlier = first.setdefault((pin.kind, pin.box), pin)
        if earlier.kernels != pin.kernels:
            raise ValueError(f"{pin.place} and {earlier.place} name different kernels for the same calls. Remove one")
    return tuple(first.values())


def _section(given: object, place: str, backends: dict[str, str | None]) -> Section:
    record = _typed(given, dict, place)
    choices = enumerate(_field(record, "choices", list, place))
    pins = tuple(_pin(each, f"{place}.choices[{index}]", backends) for index, each in choices)
    device_type = _field(record, "type", str, place).strip().lower()
    # Torch learns of another vendor's devices from an extension, which a machine without their backend lacks too.
    foreign = {backend_of(kernel) for pin in pins for kernel in pin.kernels} - {*RESERVED, *plugins()}
    if not device_type.isidentifier() or not (foreign or is_device_type(device_type)):
        raise ValueError(f"{place}.type is {device_type!r:.40}, expected a device type with no index, such as 'cpu'")
    return Section(device_type, _field(record, "hardware", str, place), pins)


def _pin(given: object, place: str, backends: dict[str, str | None]) -> Pin:
    record = _typed(given, dict, place)
    op = _field(record, "op", str, place).strip()
    check_op_name(op, f"{place}.op")
    needs_grad = _typed(record.get("needs_grad", False), bool, f"{place}.needs_grad")
    texts = _field(record, "arguments", dict, place)
    texts = {name: _typed(text, str, f"{place}.arguments.{name:.40}") for name, text in texts.items()}
    try:
        kind, box = from_texts(op, needs_grad, texts)
    except ValueError as error:
        raise ValueError(f"in {place}, {error}") from None
    kernels = tuple(canonical(_typed(each, str, f"{place}.kernels")) for each in _field(record, "kernels", list, place))
    if not kernels or not all(map(_is_id, kernels)):
        raise ValueError(f'{place}.kernels is {json.dumps(kernels):.60}, expected ids like ["cpu_simd/avx2"]')
    for backend in (backend_of(each) for each in kernels):
        if backend not in backends and backend != PARTS:
            raise ValueError(f'{place}.kernels names the backend {backend!r:.60}, which "backends" does not record')
    _check_keys(record, ("op", "needs_grad", "arguments", "example", "kernels"), place)
    pin = Pin(kind, box, kernels, _typed(record.get("example", ""), str, f"{place}.example"), place)
    return pin if "::" in op else fitted(pin, OPS[op])  # an outsider's op is known only when it is called
