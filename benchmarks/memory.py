"""The memory that work takes, on Linux with glibc."""

import ctypes
import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import torch

_T = TypeVar("_T")
_M_MMAP_THRESHOLD = -3


def in_new_process(work: Callable[..., _T], *arguments: object) -> _T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def resident(field: str) -> int:
    """In bytes: "VmRSS" is the present size, and "VmHWM" the largest."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def peak_of(work: Callable[[], object]) -> int:
    """By how many bytes the process grows at most. From here on, malloc keeps no large block that was freed."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 1 << 17)
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # starts VmHWM afresh
    before = resident("VmRSS")
    work()
    return resident("VmHWM") - before


def kept_for_backward(forward: Callable[[], Any], model: torch.nn.Module) -> int:
    """The bytes of all storages that autograd saves, but for the model's own."""
    storages: dict[int, torch.UntypedStorage] = {}

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        forward()
    own = {each.untyped_storage().data_ptr() for each in (*model.state_dict().values(), *model.buffers())}
    return sum(each.nbytes() for address, each in storages.items() if address not in own)
