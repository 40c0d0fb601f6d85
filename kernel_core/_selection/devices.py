"""What the core knows of hardware by itself, and hardware that is only assumed."""

from functools import cache

import torch

from .._errors import BackendError, bad_argument, did_you_mean, kind_of
from .._plugins.records import canonical
from .._plugins.registry import plugins
from .._specs import Device
from .process import enabled_plugins, shut_out


@cache
def cpu() -> Device:
    """Torch's report accounts for what the operating system enables, which the CPU's own flags do not."""
    capabilities = torch.cpu.get_capabilities()
    name = str(capabilities.get("cpu_name", "")).lower()
    return Device(
        "cpu",
        vendor=next((vendor for vendor in ("amd", "intel", "apple") if vendor in name), None),
        arch=capabilities.get("architecture"),
        features=[feature for feature, present in capabilities.items() if present is True],
    )


def plain_description(device: torch.device) -> Device:
    """Touches no driver. ROCm's torch calls its devices "cuda" too, so the build tells the vendor."""
    if device.type == "cpu":
        return cpu()
    vendor = "amd" if torch.version.hip else "nvidia" if torch.version.cuda else None
    return Device(device.type, device.index, vendor=vendor if device.type == "cuda" else None)


def assumed_device(assume: object) -> Device:
    """The device that `explain(assume=...)` names: a `Device`, or "backend:architecture"."""
    if isinstance(assume, Device):
        return assume
    if not isinstance(assume, str) or ":" not in assume:
        raise bad_argument("assume", kind_of(assume), "a Device, or a name like 'cuda:sm_90'", of="explain")
    name, _, arch = assume.partition(":")
    name = canonical(name)
    plugin = None if shut_out(name) else plugins().get(name)
    backend = plugin.backend() if plugin else None
    if backend is None or backend.assume_device is None:
        able = [each.name for each in enabled_plugins() if (found := each.backend()) and found.assume_device]
        raise BackendError(
            f"cannot assume {assume!r}: no installed backend named '{name}' describes hardware that is absent."
            f"{did_you_mean(name, able)} Those that do: {', '.join(able) or 'none'}."
        )
    try:
        return backend.assume_device(arch.strip().lower())
    except ValueError as error:
        raise BackendError(f"cannot assume {assume!r}: {error}") from None
