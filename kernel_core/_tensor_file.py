"""A few named tensors in a safetensors file, which is data: reading one runs nothing."""

import os
from typing import BinaryIO

import torch

_MAX_HEADER = 64 << 10  # bytes of JSON; a quantized weight needs about 250


def tensor_bytes(tensors: dict[str, torch.Tensor]) -> bytes:
    from safetensors.torch import save

    return save({name: tensor.cpu() for name, tensor in tensors.items()})


def read_tensors(file: BinaryIO, names: tuple[str, ...]) -> dict[str, torch.Tensor]:
    """`ValueError` for a damaged or foreign file. Of one that lacks a name, no tensor is read."""
    from safetensors import SafetensorError, safe_open

    start, size = file.read(9), os.fstat(file.fileno()).st_size
    header = int.from_bytes(start[:8], "little")
    if start.startswith(b"PK\3\4"):
        raise ValueError("it is a zip archive, as torch.save writes, and not a safetensors file: use torch.load")
    if len(start) < 9:
        raise ValueError(f"it is cut short: it has {size} bytes")
    if start[8:] != b"{":
        raise ValueError("it is not a safetensors file")
    if header > _MAX_HEADER:
        raise ValueError(f"its header has {header} bytes, and the limit is {_MAX_HEADER >> 10} KiB")
    if 8 + header > size:
        raise ValueError(f"it is cut short: it has {size} bytes, and its header alone needs {8 + header}")
    try:
        with safe_open(file.name, framework="pt") as stored:
            held = stored.keys()
            if not {*names} <= {*held}:
                raise ValueError(f"it holds other tensors, {held[:4]!r:.200}; expected {list(names)}")
            # Copies: the library maps the file, and a mapped file that shrinks later would end the process.
            return {name: stored.get_tensor(name).clone() for name in names}
    except (SafetensorError, RuntimeError, TypeError, OverflowError) as error:  # the last three from torch, for a shape
        raise ValueError(f"it is cut short or damaged: {str(error).splitlines()[0]:.300}") from None
