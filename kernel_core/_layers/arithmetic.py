"""What layers compute straight from the codes. `dtype` is that of the float weight that the codes replaced."""

import torch
from torch import Tensor

from .. import ops
from .._errors import bad_argument
from .._quantized import TILE, QuantizedWeight


def project(x: Tensor, weight: QuantizedWeight, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    if x.is_floating_point() and x.itemsize < dtype.itemsize:  # a layer that a half model keeps in float32
        x = x.to(dtype)
    return ops.quantized_linear(x, weight, bias, quantize_input=True)


def row(weight: QuantizedWeight, index: int, dtype: torch.dtype) -> Tensor:
    """`look_up` for one 8-bit row that is known to exist, in a third of the torch calls."""
    tile, lane = divmod(index, TILE)
    scales = weight.scales[tile, :, lane, None].float()
    levels = weight.codes[tile, :, lane].float().view(-1, weight.group_size)
    return levels.sub_(128).mul_(scales).view(-1)[: weight.shape[1]].to(dtype)


def look_up(weight: QuantizedWeight, ids: Tensor, dtype: torch.dtype, *, by_words: bool = False) -> Tensor:
    """`by_words` moves four codes at a time, by a view that tracers cannot follow."""
    rows, width = weight.shape
    if ids.dtype not in (torch.int32, torch.int64):
        raise bad_argument("input", f"a tensor of {ids.dtype}", "token ids, in int64 or int32", of="embedding")
    flat = ids.reshape(-1)
    # Indexing alone would let negative ids wrap round, and those in the last tile's padding through.
    flat = torch.arange(rows, device=ids.device).index_select(0, flat)
    tile, lane = flat // TILE, flat % TILE
    if by_words and not weight.codes.storage_offset() % 4:
        codes = weight.codes.view(torch.int32)[tile, :, lane].view(torch.uint8)
    else:
        codes = weight.codes[tile, :, lane]
    if weight.bits == 4:
        codes = torch.cat((codes & 15, codes >> 4), dim=-1)
    groups = weight.scales.shape[1]
    levels = codes.float().view(-1, groups, weight.group_size).sub_(1 << weight.bits - 1)
    values = levels.mul_(weight.scales[tile, :, lane].unsqueeze(-1)).flatten(1)[:, :width]
    return values.to(dtype).reshape(*ids.shape, width).contiguous()
