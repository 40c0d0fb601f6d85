"""Launch configurations for each family of AMD GPUs. They fit its registers and local memory; none is timed yet."""

from dataclasses import replace
from functools import cache

import torch
from kernel_core_triton import Target, Tile, Tuning

from ._devices import arch_of, described

# Add the entry that `make gpu` prints once it has passed on a card, and say so in docs/gpu.md. That architecture's
# first uses then go unchecked, and the kernels that it lists go ahead of torch's.
RUN_ON_HARDWARE: dict[str, set[str]] = {}

# Instinct cards. Loads are pipelined through registers here, so two stages are the most that pay.
_CDNA = Tuning(
    warp_size=64,
    shared_memory=64 * 1024,
    most_programs=2**32 // 512 - 1,  # HIP counts a launch's threads in 32 bits
    row_warps=8,
    attention={128: Tile(128, 32, warps=4), 256: Tile(64, 32, warps=4)},
    masked_attention={128: Tile(64, 32, warps=4), 256: Tile(64, 16, warps=4)},
    split_attention={128: Tile(16, 64, warps=4), 256: Tile(16, 32, warps=4)},
    float32_attention={128: Tile(32, 32, warps=4), 256: Tile(16, 16, warps=4)},
    int8_matmul={
        16: Tile(16, 32, 256, warps=2, stages=2),
        128: Tile(64, 64, 128, warps=4, stages=2),
        129: Tile(128, 128, 64, warps=4, stages=2),
    },
    mixed_matmul={16: Tile(16, 32, 256, warps=2, stages=2), 17: Tile(128, 64, 64, warps=4, stages=2)},
    quantized_linear={
        16: Tile(16, 32, 256, warps=2, stages=2),
        64: Tile(64, 64, 64, warps=4, stages=2),
        65: Tile(128, 128, 32, warps=4, stages=2),
    },
    float32_matmul={16: Tile(16, 32, 32, warps=2, stages=2), 17: Tile(64, 64, 32, warps=4, stages=2)},
)
_CDNA4 = replace(
    _CDNA,
    shared_memory=160 * 1024,
    attention={128: Tile(128, 64, warps=4, stages=2), 256: Tile(64, 32, warps=4, stages=2)},
    int8_matmul={**_CDNA.int8_matmul, 129: Tile(128, 128, 128, warps=4, stages=2)},
)
# Radeon cards: half the lanes, at most 256 registers, and matrix operands held twice in each wave.
_RDNA = Tuning(
    warp_size=32,
    shared_memory=64 * 1024,
    most_programs=2**32 // 512 - 1,
    row_warps=16,
    attention={64: Tile(64, 32, warps=4), 128: Tile(64, 16, warps=4), 256: Tile(16, 16, warps=8)},
    masked_attention={64: Tile(64, 16, warps=4), 256: Tile(16, 16, warps=8)},
    split_attention={64: Tile(16, 32, warps=4), 128: Tile(16, 32, warps=8), 256: Tile(16, 16, warps=16)},
    float32_attention={256: Tile(16, 16, warps=8)},
    int8_matmul={16: Tile(16, 32, 128, warps=2, stages=2), 17: Tile(64, 64, 64, warps=4, stages=2)},
    mixed_matmul={16: Tile(16, 32, 64, warps=2, stages=2), 17: Tile(64, 64, 32, warps=4, stages=2)},
    quantized_linear={16: Tile(16, 64, 64, warps=4, stages=2), 17: Tile(64, 64, 32, warps=4, stages=2)},
    float32_matmul={16: Tile(16, 32, 16, warps=4), 17: Tile(64, 64, 16, warps=8)},
)


def target_for(arch: str, processors: int) -> Target:
    tuning = _RDNA if "wave32" in described(arch).features else _CDNA4 if arch == "gfx950" else _CDNA
    return Target(arch, processors, tuning, proven=arch in RUN_ON_HARDWARE)


@cache
def target_of(device: torch.device) -> Target:
    properties = torch.cuda.get_device_properties(device)
    return target_for(arch_of(properties.gcnArchName), properties.multi_processor_count)
