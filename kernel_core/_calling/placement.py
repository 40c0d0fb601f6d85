"""Which device a call runs on."""

from typing import Any

import torch

from .._errors import ArgumentError, bad_argument, did_you_mean, kind_of
from .._ops.op import Op
from .._specs import is_device_type

_HOSTS = ("cpu", "meta")


def checked_device_type(device_type: object, of: str) -> str | None:
    if device_type is None or is_device_type(device_type):
        return device_type  # type: ignore[return-value]
    hint = did_you_mean(str(device_type).lower().replace("rocm", "cuda"), ("cpu", "cuda", "mps", "xpu", "meta"))
    raise bad_argument(
        "device_type", kind_of(device_type), f"a torch device type such as 'cpu' or 'cuda'.{hint}", of=of
    )


def current_device(device_type: str | None) -> torch.device:
    """Where torch would put a new tensor, of this type of device if one is given."""
    default = torch.get_default_device()
    if device_type is None or device_type == default.type:
        return default
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is not None and accelerator.type == device_type and torch.accelerator.is_available():
        return torch.device(device_type, torch.accelerator.current_device_index())
    return torch.device(device_type)


def infer_device(op: Op, placed: list[tuple[str, Any]], device_type: str | None) -> tuple[torch.device, set[str]]:
    """The call's device, and the pinned arguments that must join it. `placed` holds tensors, weights or specs."""
    if not placed:
        return current_device(device_type), set()
    devices = [value.device for _, value in placed]
    if devices.count(devices[0]) == len(devices) and device_type in (None, devices[0].type):
        return devices[0], set()

    # Only a mix gets this far, so a call on the CPU never asks the driver about pinned memory.
    target = next((device for device in devices if device.type != "cpu"), None) or current_device(device_type)
    strays = [(name, value) for name, value in placed if not _same(value.device, target)]
    if device_type in (None, target.type) and all(_can_join(op, name, value, target) for name, value in strays):
        return target, {name for name, _ in strays}
    where = ", ".join(f"'{name}' is on {value.device}" for name, value in placed)
    wanted = f"device_type is '{device_type}', but " if device_type else ""
    raise ArgumentError(
        f"{op.name}: {wanted}{where}. Expected one device: move them with .to(). "
        "Only pinned host tensors that the op does not write to can join a GPU."
    )


def _same(one: torch.device, other: torch.device) -> bool:
    """A spec may leave its device's index out."""
    return one.type == other.type and (one.index == other.index or None in (one.index, other.index))


def _can_join(op: Op, name: str, value: Any, target: torch.device) -> bool:
    if value.device.type != "cpu" or target.type in _HOSTS or name in op.mutates:
        return False
    return bool(value.is_pinned() if isinstance(value, torch.Tensor) else getattr(value, "pinned", False))
