"""Finding and describing AMD GPUs. Only `why_unavailable` and `describe` touch the driver."""

import os
import re

import torch

import kernel_core as kc

_VISIBILITY = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
_ARCH = re.compile(r"gfx([6-9]|[1-9]\d)([0-9a-f])[0-9a-f]")  # major, minor, stepping


def why_unavailable() -> str | None:
    if torch.version.cuda and not torch.version.hip:
        return f"torch {torch.__version__} is a CUDA build; for an AMD GPU, install a ROCm build of torch"
    if not torch.version.hip:
        return f"torch {torch.__version__} was built without ROCm; for an AMD GPU, install a ROCm build of torch"
    if torch.cuda.is_available():
        return None
    if settings := [f"{name}={os.environ[name]!r}" for name in _VISIBILITY if name in os.environ]:
        return f"torch finds no AMD GPU with {', '.join(settings)}; compare that with `rocminfo`"
    return "torch finds no AMD GPU; check that `rocminfo` lists one, and that you may read and write /dev/kfd"


def arch_of(name: str) -> str:
    """Without the modes that the driver appends, as in "gfx942:sramecc+:xnack-"."""
    return name.partition(":")[0]


def describe(device: torch.device) -> kc.Device:
    index = torch.cuda.current_device() if device.index is None else device.index
    if index >= torch.cuda.device_count():  # a spec given to `explain` may name any device
        return kc.Device("cuda", index, vendor="amd")
    return described(arch_of(torch.cuda.get_device_properties(index).gcnArchName), index)


def assume(arch: str) -> kc.Device:
    if not _ARCH.fullmatch(arch_of(arch)):
        raise ValueError(f"{arch!r} is no AMD architecture; expected one such as gfx90a, gfx942, gfx950 or gfx1100")
    return described(arch_of(arch))


def described(arch: str, index: int | None = None) -> kc.Device:
    """Limits rest on features. Capabilities say little here: gfx900, without matrix cores, shares 9.0 with gfx90a."""
    named = _ARCH.fullmatch(arch)
    if named is None:
        return kc.Device("cuda", index, vendor="amd", arch=arch)
    major, minor = int(named[1]), int(named[2], 16)
    features = ["wave32" if major >= 10 else "wave64"]
    if major >= 11:
        features += ["matrix_cores", "wmma"]
    elif arch in ("gfx908", "gfx90a") or (major == 9 and minor >= 4):
        features += ["matrix_cores", "mfma"]
    return kc.Device("cuda", index, vendor="amd", arch=arch, capability=(major, minor), features=features)
