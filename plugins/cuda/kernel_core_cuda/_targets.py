"""Launch configurations for each family of NVIDIA GPUs. They fit its registers and shared memory; none is timed yet."""

from dataclasses import replace
from functools import cache

import torch
from kernel_core_triton import Target, Tile, Tuning

# Add the entry that `make gpu` prints once it has passed on a card, and say so in docs/gpu.md. That architecture's
# first uses then go unchecked, and the kernels that it lists go ahead of torch's.
RUN_ON_HARDWARE: dict[str, set[str]] = {}

# Every card from Ampere on offers at least this: GeForce and workstation cards, Jetson, and whatever comes next.
_COMMON = Tuning(
    warp_size=32,
    shared_memory=99 * 1024,
    most_programs=2**31 - 1,
    row_warps=16,
    registers=65_536,
    attention={
        64: Tile(128, 64, warps=8, stages=3),
        128: Tile(64, 32, warps=4, stages=2),
        256: Tile(64, 16, warps=8, stages=2),
    },
    masked_attention={128: Tile(32, 32, warps=4, stages=2), 256: Tile(32, 16, warps=8, stages=2)},
    split_attention={128: Tile(16, 64, warps=4, stages=2), 256: Tile(16, 32, warps=4, stages=2)},
    float32_attention={128: Tile(16, 32, warps=8), 256: Tile(16, 16, warps=8)},
    int8_matmul={
        16: Tile(16, 32, 256, warps=4, stages=4),
        128: Tile(64, 64, 128, warps=4, stages=4),
        129: Tile(128, 128, 64, warps=8, stages=4),
    },
    mixed_matmul={16: Tile(16, 32, 256, warps=4, stages=4), 17: Tile(128, 64, 64, warps=8, stages=3)},
    quantized_linear={
        16: Tile(16, 32, 256, warps=4, stages=3),
        64: Tile(64, 64, 64, warps=4, stages=3),
        65: Tile(128, 128, 32, warps=8, stages=3),
    },
    float32_matmul={16: Tile(16, 32, 32, warps=4, stages=2), 17: Tile(64, 64, 16, warps=8, stages=2)},
)
_A100 = replace(
    _COMMON,
    shared_memory=163 * 1024,
    masked_attention={**_COMMON.masked_attention, 128: Tile(64, 32, warps=4, stages=2)},
    split_attention={128: Tile(16, 64, warps=4, stages=3), 256: Tile(16, 32, warps=4, stages=3)},
)
# Its matrix instructions read shared memory themselves, which leaves registers for larger tiles.
_HOPPER = replace(
    _A100,
    shared_memory=227 * 1024,
    attention={128: Tile(128, 64, warps=8, stages=3), 256: Tile(64, 32, warps=8, stages=2)},
    int8_matmul={**_COMMON.int8_matmul, 129: Tile(128, 128, 128, warps=8, stages=3)},
    quantized_linear={**_COMMON.quantized_linear, 65: Tile(128, 128, 64, warps=8, stages=3)},
)
_FAMILIES = {"sm_80": _A100, "sm_90": _HOPPER, "sm_100": _HOPPER, "sm_103": _HOPPER}


def target_for(arch: str, processors: int) -> Target:
    return Target(arch, processors, _FAMILIES.get(arch, _COMMON), proven=arch in RUN_ON_HARDWARE)


@cache
def target_of(device: torch.device) -> Target:
    properties = torch.cuda.get_device_properties(device)
    return target_for(f"sm_{properties.major}{properties.minor}", properties.multi_processor_count)
