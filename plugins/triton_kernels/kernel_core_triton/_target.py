"""What a vendor's plugin tells the launchers about a GPU."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Tile:
    """One program's share of a product: `rows` x `columns` results, summed `depth` terms at a time.

    In attention the rows are queries and the columns keys. `stages` is the depth of the pipeline of loads.
    """

    rows: int
    columns: int
    depth: int = 0
    warps: int = 4
    stages: int = 1


# By the largest size that each tile serves, in rising order. The last also serves all that is larger.
Tiles = Mapping[int, Tile]


@dataclass(frozen=True, eq=False, kw_only=True)
class Tuning:
    """The launch configurations of a family of architectures."""

    warp_size: int
    shared_memory: int  # bytes that one program may use
    most_programs: int  # in one launch
    row_warps: int  # the most that share a row
    registers: int | None = None  # in a processor, if the compiler takes a limit on them
    # By head size.
    attention: Tiles
    masked_attention: Tiles
    split_attention: Tiles
    float32_attention: Tiles
    # By rows.
    int8_matmul: Tiles
    mixed_matmul: Tiles  # 16-bit floats by int8
    quantized_linear: Tiles
    float32_matmul: Tiles  # float32 has no matrix unit of full precision

    def planning_for(self, resident_warps: int) -> dict[str, int]:
        """Options for a kernel that needs only so many warps in a processor. ptxas may else spill to fit in more."""
        return {"maxnreg": min(255, self.registers // (resident_warps * self.warp_size))} if self.registers else {}


@dataclass(frozen=True, eq=False)
class Target:
    """One GPU. `proven` says that conformance has passed on a card of this architecture."""

    arch: str
    processors: int  # multiprocessors, or compute units
    tuning: Tuning
    proven: bool = False
    checking: bool = False  # for the small call of a check on first use


def tile_for(tiles: Tiles, size: int) -> Tile:
    for most, tile in tiles.items():
        if size <= most:
            return tile
    return tiles[max(tiles)]
