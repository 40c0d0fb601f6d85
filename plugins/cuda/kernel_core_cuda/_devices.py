"""Finding and describing NVIDIA GPUs. Only `why_unavailable` and `describe` touch the driver."""

import os
import re

import torch

import kernel_core as kc


def why_unavailable() -> str | None:
    if torch.version.hip:
        return f"torch {torch.__version__} is a ROCm build; AMD GPUs are served by kernel-core-rocm"
    if not torch.version.cuda:
        return f"torch {torch.__version__} was built without CUDA; for an NVIDIA GPU, install a CUDA build of torch"
    if torch.cuda.is_available():
        return None
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"torch finds no NVIDIA GPU with CUDA_VISIBLE_DEVICES={visible!r}; compare that with `nvidia-smi -L`"
    return f"torch finds no NVIDIA GPU; check that `nvidia-smi` lists one, with a driver for CUDA {torch.version.cuda}"


def describe(device: torch.device) -> kc.Device:
    index = torch.cuda.current_device() if device.index is None else device.index
    if index >= torch.cuda.device_count():  # a spec given to `explain` may name any device
        return kc.Device("cuda", index, vendor="nvidia")
    properties = torch.cuda.get_device_properties(index)
    return _described(index, properties.major, properties.minor)


def assume(arch: str) -> kc.Device:
    named = re.fullmatch(r"sm_?([5-9]|[1-9]\d)(\d)[af]?", arch)
    if named is None:
        raise ValueError(f"{arch!r} is no NVIDIA architecture; expected one such as sm_80, sm_90 or sm_100")
    return _described(None, int(named[1]), int(named[2]))


def _described(index: int | None, major: int, minor: int) -> kc.Device:
    return kc.Device("cuda", index, vendor="nvidia", arch=f"sm_{major}{minor}", capability=(major, minor))
