"""A profile in memory."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache

import torch

from .._errors import ProfileWarning, warn_caller
from .._specs import Device
from ..stored import stored
from .ranges import Box, Kind

Rejected = Mapping[str, Mapping[str, str]]  # by op and kernel: the fault that tuning found


@stored
@dataclass(frozen=True)
class Pin:
    """The first of `kernels` that accepts serves the calls of this kind in this box. `example` was one of them."""

    kind: Kind
    box: Box
    kernels: tuple[str, ...]
    example: str
    place: str = ""  # in the file


@stored
@dataclass(frozen=True)
class Section:
    """The choices made on one model of device."""

    device_type: str
    hardware: str
    pins: tuple[Pin, ...]


@stored
@dataclass(frozen=True, eq=False)
class Profile:
    """Compared by identity, so that it is cheap in a scope; equal files at one path are read as one object."""

    path: str
    backends: Mapping[str, str | None]  # their versions
    sections: tuple[Section, ...]
    rejected: Rejected
    told: set[str] = field(default_factory=set)  # the warnings given so far

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({"rejected": {}} | state)  # pickles of the first release lack it

    def warn_once(self, message: str) -> None:
        if message not in self.told:
            warn_caller(message, ProfileWarning)
            self.told.add(message)  # not reached if the warning is an error, which then comes on every call

    def section_for(self, device: Device) -> Section | None:
        """The one made on this hardware, or else the first for its type of device."""
        typed = [each for each in self.sections if each.device_type == device.type]
        return min(typed, key=lambda each: each.hardware != hardware_of(device), default=None)


@lru_cache(maxsize=64)
def hardware_of(device: Device) -> str:
    """The same for every device of one model, whatever its index."""
    parts = [device.vendor, device.arch or ".".join(map(str, device.capability or ()))]
    if device.type == "cpu":  # a virtual machine may give one name to several generations
        name = torch.cpu.get_capabilities().get("cpu_name") or device.vendor
        parts = [name, device.arch, torch.backends.cpu.get_cpu_capability()]
    return " ".join(word for part in parts if part for word in part.split()) or "unknown"
