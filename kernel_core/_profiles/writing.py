"""Writing a profile's file: the same choices give the same bytes, and a reader never sees half of them."""

import json
from collections.abc import Iterable
from typing import Any

import torch

from .._errors import ArgumentError
from .._files import write_atomically
from .._plugins.records import PARTS, REFERENCE, backend_of, canonical
from .._plugins.registry import plugins
from .._version import __version__
from .ranges import as_texts
from .reading import FORMAT, MAX_BYTES, VERSION
from .records import Pin, Rejected, Section


def write_profile(path: str, sections: Iterable[Section], rejected: Rejected, more_backends: Iterable[str]) -> None:
    """The backends of the pinned kernels are recorded, and `more_backends`, for the calls that are not listed."""
    sections = sorted(sections, key=lambda each: (each.device_type, each.hardware))
    names = {backend_of(kernel) for each in sections for pin in each.pins for kernel in pin.kernels}
    frozen = any("frozen" in argument[3:] for each in sections for pin in each.pins for argument in pin.kind.arguments)
    needs_the_latest = rejected or frozen or PARTS in names
    names = (names | {*map(canonical, more_backends)}) - {PARTS}
    document = {
        "format": FORMAT,
        "version": VERSION if needs_the_latest else 1,  # the oldest whose readers obey all of it
        "made_with": {"kernel-core": __version__, "torch": str(torch.__version__)},
        "backends": {name: version_of(name) for name in sorted(names)},
        **({"rejected": {op: dict(sorted(rejected[op].items())) for op in sorted(rejected)}} if rejected else {}),
        "devices": [
            {
                "type": each.device_type,
                "hardware": each.hardware,
                "choices": [_choice(pin) for pin in sorted(each.pins, key=lambda pin: (pin.kind, pin.box))],
            }
            for each in sections
        ],
    }
    data = f"{json.dumps(document, indent=2)}\n".encode()
    if len(data) > MAX_BYTES:
        count = sum(len(each.pins) for each in sections)
        raise ArgumentError(
            f"cannot write the profile {path}: its {count} choices take more than {MAX_BYTES >> 20} MiB, the limit "
            "for a profile. Make one for each part of the workload."
        )
    write_atomically(path, "profile", data)


def version_of(backend: str) -> str | None:
    plugin = None if backend == REFERENCE else plugins().get(backend)
    return str(plugin.version) if plugin and plugin.version else None


def _choice(pin: Pin) -> dict[str, Any]:
    return {
        "op": pin.kind.op,
        **({"needs_grad": True} if pin.kind.needs_grad else {}),
        "arguments": as_texts(pin.kind, pin.box),
        "example": pin.example,
        "kernels": pin.kernels,
    }
