"""Writing a profile's file: the same choices give the same bytes, and a reader never sees half of them."""

import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ..._errors import ArgumentError
from ..._plugins.records import REFERENCE, canonical
from ..._plugins.registry import plugins
from .ranges import as_texts
from .reading import FORMAT, MAX_BYTES, VERSION
from .records import Pin, Section


def write_profile(path: str, sections: Iterable[Section], more_backends: Iterable[str] = ()) -> None:
    """The backends of the pinned kernels are recorded, and always `cpu_ref`, the last resort of unlisted calls."""
    from ... import __version__

    sections = sorted(sections, key=lambda each: (each.device_type, each.hardware))
    names = {kernel.partition("/")[0] for each in sections for pin in each.pins for kernel in pin.kernels}
    names |= {*map(canonical, more_backends), *({"cpu_ref"} & plugins().keys())}
    document = {
        "format": FORMAT,
        "version": VERSION,
        "made_with": {"kernel-core": __version__, "torch": str(torch.__version__)},
        "backends": {name: version_of(name) for name in sorted(names)},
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
    with _beside(path) as (draft, target):
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)


def check_writable(path: str) -> None:
    with _beside(path):
        pass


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


@contextmanager
def _beside(path: str) -> Iterator[tuple[Path, Path]]:
    """A new empty file, and the file that it may replace: the one that `path` names, or links to."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        if target.exists() and not target.is_file():
            raise ArgumentError(f"cannot write the profile {path}: it is a folder or a device, expected a file's path")
        draft.touch(exist_ok=False)
        try:
            yield draft, target
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:  # its message would name the draft
        raise OSError(error.errno, f"cannot write the profile: {error.strerror or error}", path) from None
