"""Contestants that do only what a case cannot avoid: copy its bytes, read them, or multiply and add."""

import ctypes
import os
import subprocess
import tempfile
from functools import cache, partial
from pathlib import Path

import torch

from .harness import Contestant, rotating


@cache
def _probes() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "limits.so"), Path(__file__).with_suffix(".cpp")
        flags = ["-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True)
        probes = ctypes.CDLL(str(library))
    probes.read_words.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int, ctypes.c_int]
    probes.read_words.restype = ctypes.c_uint64
    probes.multiply_add.argtypes = [ctypes.c_int64, ctypes.c_float, ctypes.c_int]
    probes.multiply_add.restype = ctypes.c_double
    return probes


def copying(moved_bytes: int) -> dict[str, Contestant]:
    """Reads half of the bytes and writes half, to memory that is already mapped."""
    source = torch.ones(moved_bytes // 8)

    def verify(result: object) -> None:
        assert isinstance(result, torch.Tensor)
        assert torch.equal(result, source)

    return {"copy": Contestant(partial(torch.empty_like(source).copy_, source), verify)}


def reading(read_bytes: int, copies: int) -> dict[str, Contestant]:
    """CPUs differ in how many streams a core needs to fill its bandwidth, so there are two contestants."""
    count, threads = read_bytes // 4096 * 512, torch.get_num_threads()
    buffers = [torch.ones(count, dtype=torch.int64) for _ in range(copies)]

    def read(words: torch.Tensor, streams: int) -> object:
        return _probes().read_words(words.data_ptr(), count, streams, threads)

    def verify(result: object) -> None:
        assert result == count

    return {
        f"read by {streams}": Contestant(rotating([partial(read, words, streams) for words in buffers]), verify)
        for streams in (1, 4)
    }


def multiplying(count: int) -> dict[str, Contestant]:
    def verify(result: object) -> None:
        assert isinstance(result, float)
        assert 0.99 * count <= result <= count

    return {"arithmetic": Contestant(partial(_probes().multiply_add, count, 1, torch.get_num_threads()), verify)}
