"""Quantized weights: the stored layout, and the rounding that fills it. docs/quantization.md gives the reasons."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch.nn.functional import pad

from ._errors import ArgumentError, bad_argument, kind_of
from ._files import checked_path, reading, write_atomically
from ._specs import check_format, dtype_name
from ._torch import fits_storage, interception, owns_plain_storage
from .stored import public

LAYOUT_VERSION = 1
_PARTS = {"codes", "scales", "format"}
TILE = 16  # output rows whose codes are interleaved
_CHUNK = 1 << 19  # elements rounded at once, so that temporaries stay in cache


def check_storage(of: str, **tensors: torch.Tensor) -> None:
    """Torch reads a freed storage without a check, and the process dies."""
    if torch.compiler.is_compiling() or interception():
        return
    for name, tensor in tensors.items():
        if owns_plain_storage(tensor) and not fits_storage(tensor):
            raise bad_argument(name, "a tensor whose storage was freed or shrunk", "one that holds its data", of=of)


def stored_shapes(shape: tuple[int, int], bits: int, group_size: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    tiles, groups = (shape[0] + TILE - 1) // TILE, (shape[1] + group_size - 1) // group_size
    return (tiles, groups * (group_size * bits // 32), TILE, 4), (tiles, groups, TILE)


@public
@dataclass(frozen=True, eq=False, repr=False)
class QuantizedWeight:
    """An (outputs, inputs) matrix as `bits`-bit codes, with one scale for each `group_size` inputs of an output.

    Layout 1, with outputs padded to tiles of 16 and inputs to whole groups:

    - `scales[t, g, r]`, bfloat16, belongs to group `g` of output `16 t + r`.
    - `codes[t, w, r, j]` is a uint8. With 8 bits it is the code of input `4 w + j`; with 4 bits its low half is the
      code of input `8 w + j` and its high half that of input `8 w + 4 + j`.
    - A value is `(code - 2 ** (bits - 1)) * scale`. Padding holds the value 0.
    """

    codes: torch.Tensor
    scales: torch.Tensor
    shape: tuple[int, int]
    bits: int
    group_size: int
    version: int = LAYOUT_VERSION

    def __post_init__(self) -> None:
        of = "QuantizedWeight"
        if self.version != LAYOUT_VERSION:
            raise ArgumentError(
                f"{of}: the layout is version {self.version}, and this kernel-core reads version {LAYOUT_VERSION}. "
                "Upgrade kernel-core, or quantize again."
            )
        check_format(self.bits, self.group_size, of)
        paired = isinstance(self.shape, tuple) and len(self.shape) == 2
        if not paired or not all(isinstance(size, (int, torch.SymInt)) and size >= 0 for size in self.shape):
            raise bad_argument("shape", self.shape, "a tuple (outputs, inputs)", of=of)
        self.check()

    def check(self) -> None:
        """Raise `ArgumentError` unless the tensors fit the layout. Dispatch repeats this, since tensors can change."""
        of = "QuantizedWeight"
        codes_shape, scales_shape = stored_shapes(self.shape, self.bits, self.group_size)
        for name, tensor, dtype, shape in (
            ("codes", self.codes, torch.uint8, codes_shape),
            ("scales", self.scales, torch.bfloat16, scales_shape),
        ):
            if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_nested:
                raise bad_argument(name, kind_of(tensor), "a dense tensor", of=of)
            if tensor.dtype != dtype or tensor.shape != shape:
                came = f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"
                raise bad_argument(name, came, f"{dtype_name(dtype)}{list(shape)} for {self.shape}", of=of)
            if not tensor.is_contiguous() or tensor.requires_grad:
                raise bad_argument(name, "a strided or trainable tensor", "a contiguous constant", of=of)
        if self.scales.device != self.codes.device:
            raise bad_argument("scales", f"a tensor on {self.scales.device}", f"one on {self.codes.device}", of=of)

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> Self:
        """The same weight on another device."""
        if not isinstance(device, (torch.device, str, int)):
            raise bad_argument("device", device, "a device; dequantize() gives floats", of="QuantizedWeight.to")
        check_storage("QuantizedWeight.to", codes=self.codes, scales=self.scales)
        codes, scales = (tensor.to(device, non_blocking=non_blocking) for tensor in (self.codes, self.scales))
        return replace(self, codes=codes, scales=scales)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The matrix that the codes stand for. It is exact in float32 and float64."""
        of = "QuantizedWeight.dequantize"
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise bad_argument("dtype", dtype, "a floating dtype", of=of)
        check_storage(of, codes=self.codes, scales=self.scales)
        codes = self.codes if self.bits == 8 else torch.cat((self.codes & 15, self.codes >> 4), dim=-1)
        tiles, groups, _ = self.scales.shape
        levels = codes.transpose(1, 2).reshape(tiles, TILE, groups, self.group_size).float() - (1 << self.bits - 1)
        values = levels * self.scales.transpose(1, 2).float().unsqueeze(-1)
        matrix = values.reshape(tiles * TILE, groups * self.group_size)[: self.shape[0], : self.shape[1]]
        return matrix.to(dtype).contiguous()

    def state_dict(self) -> dict[str, torch.Tensor]:
        """Plain tensors, for safetensors or `torch.save`. "format" is (version, bits, group size, outputs, inputs)."""
        check_storage("QuantizedWeight.state_dict", codes=self.codes, scales=self.scales)
        header = torch.tensor([self.version, self.bits, self.group_size, *self.shape], device="cpu")
        return {"codes": self.codes, "scales": self.scales, "format": header}

    @classmethod
    def from_state_dict(cls, tensors: Mapping[str, torch.Tensor]) -> Self:
        """The weight that `state_dict` saved, once its version and shapes are checked."""
        of = "QuantizedWeight.from_state_dict"
        if not isinstance(tensors, Mapping) or not tensors.keys() >= _PARTS:
            came = f"keys {list(tensors)[:8]}" if isinstance(tensors, Mapping) else kind_of(tensors)
            raise bad_argument("tensors", came, "the keys 'codes', 'scales' and 'format'", of=of)
        header = tensors["format"]
        if not isinstance(header, torch.Tensor) or header.layout != torch.strided or header.is_nested:
            raise bad_argument("format", kind_of(header), "a dense tensor", of=of)
        if header.dtype != torch.int64 or header.ndim != 1 or not len(header):
            raise bad_argument("format", f"{dtype_name(header.dtype)}{list(header.shape)}", "a vector of int64", of=of)
        if header.is_meta:
            raise bad_argument("format", "a meta tensor", "one that holds its data", of=of)
        check_storage(of, format=header)
        if header[0] == LAYOUT_VERSION and len(header) != 5:
            raise bad_argument("format", f"{len(header)} numbers", "5", of=of)
        # A later layout may have another header; the constructor refuses it by its version.
        version, bits, group_size, outputs, inputs = [*header[:5].tolist(), 0, 0, 0, 0][:5]
        weight = cls(tensors["codes"], tensors["scales"], (outputs, inputs), bits, group_size, version)
        check_storage(of, codes=weight.codes, scales=weight.scales)
        if not weight.scales.is_meta and not weight.scales.isfinite().all():
            raise bad_argument("scales", "NaN or infinity", "finite values: the data are damaged", of=of)
        return weight

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `state_dict()` as a safetensors file, atomically."""
        from safetensors.torch import save

        path = checked_path(path, "path", "QuantizedWeight.save")
        if self.codes.is_meta:
            raise ArgumentError("QuantizedWeight.save: the weight is on the meta device, and has no data to save")
        write_atomically(path, "quantized weight", save(self.to("cpu").state_dict()))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """The weight that `save` wrote, on the CPU. `ArgumentError` names the file and what is wrong with it."""
        from safetensors import SafetensorError, safe_open

        of = "QuantizedWeight.load"
        with reading(checked_path(path, "path", of), "quantized weight", of) as file:
            try:
                with safe_open(file.name, framework="pt") as held:
                    if not {*held.keys()} >= _PARTS:
                        raise ValueError(f"it holds other tensors, {held.keys()[:4]!r:.200}; expected {sorted(_PARTS)}")
                    # Copies: the library maps the file, and a mapped file that shrinks later would end the process.
                    tensors = {name: held.get_tensor(name).clone() for name in _PARTS}
            except (SafetensorError, RuntimeError, TypeError, OverflowError) as error:  # the last three from torch
                cause = "it is cut short or damaged, or not a safetensors file (for torch.save's, use torch.load)"
                raise ValueError(f"{cause}: {str(error).splitlines()[0]:.300}") from None
            return cls.from_state_dict(tensors)

    def __reduce__(self) -> tuple[Any, ...]:
        # Through the constructor, so that an unpickled weight is checked too.
        return type(self), (self.codes, self.scales, self.shape, self.bits, self.group_size, self.version)

    def __repr__(self) -> str:
        return f"QuantizedWeight({self.shape}, bits={self.bits}, group_size={self.group_size}, device='{self.device}')"


torch.serialization.add_safe_globals([QuantizedWeight])


def _levels(groups: torch.Tensor, scales: torch.Tensor, bits: int) -> torch.Tensor:
    half = 1 << bits - 1
    return (groups / torch.where(scales == 0, 1, scales)).round_().clamp_(-half, half - 1)


def _scales(groups: torch.Tensor, bits: int) -> torch.Tensor:
    """Scales are rounded to bfloat16 before any code is chosen, so their short mantissa adds no error."""
    low, high = groups.aminmax(dim=-1, keepdim=True)
    if bits == 8:
        return (torch.maximum(-low, high) / 127).bfloat16().float()
    # Levels run from -8 to 7, so the sign puts the largest magnitude on the longer side. Of several steps we keep the
    # one with the least squared error, among those that leave no value further off than the first step could.
    peak = torch.where(-low > high, low, high)
    unit = torch.where(peak == 0, 1, peak.abs())
    best = (peak / -7).bfloat16().float()
    least = ((_levels(groups, best, 4) * best - groups) / unit).square_().sum(-1, keepdim=True)
    for level in (-7.4, -7.7, -8.0, -8.3, -8.6):
        scales = (peak / level).bfloat16().float()
        errors = ((_levels(groups, scales, 4) * scales - groups) / unit).square_()
        total = errors.sum(-1, keepdim=True)
        better = (total < least) & (errors.amax(-1, keepdim=True) <= 14**-2)
        best, least = torch.where(better, scales, best), torch.where(better, total, least)
    return best


def quantize(weight: torch.Tensor, bits: int = 8, group_size: int = 32) -> QuantizedWeight:
    """Round an (outputs, inputs) matrix of any size to 8 or 4 bits, for `ops.quantized_linear`."""
    check_format(bits, group_size, "quantize")
    if not isinstance(weight, torch.Tensor) or weight.layout != torch.strided or weight.is_nested or weight.is_meta:
        raise bad_argument("weight", kind_of(weight), "a dense torch tensor that holds data", of="quantize")
    if weight.ndim != 2 or not weight.is_floating_point():
        came = f"{dtype_name(weight.dtype)}{list(weight.shape)}"
        hint = "; for a stack of experts, give its .flatten(0, 1)" * (weight.ndim == 3)
        raise bad_argument("weight", came, f"a floating matrix (outputs, inputs){hint}", of="quantize")
    check_storage("quantize", weight=weight)
    largest = min(torch.finfo(weight.dtype).max, torch.finfo(torch.float32).max)
    shape = (weight.shape[0], weight.shape[1])
    codes_shape, scales_shape = stored_shapes(shape, bits, group_size)
    codes = torch.empty(codes_shape, dtype=torch.uint8, device=weight.device)
    scales = torch.empty(scales_shape, dtype=torch.bfloat16, device=weight.device)
    tiles, groups, _ = scales_shape
    step = max(1, _CHUNK // max(1, TILE * groups * group_size))
    for first in range(0, tiles if groups else 0, step):
        rows = weight.detach()[first * TILE : (first + step) * TILE].float()
        if not rows.isfinite().all():
            raise bad_argument("weight", "NaN or infinity", "values that are finite in float32", of="quantize")
        rows = pad(rows, (0, groups * group_size - shape[1], 0, -len(rows) % TILE))
        grouped = rows.reshape(-1, TILE, groups, group_size)
        chosen = _scales(grouped, bits)
        levels = _levels(grouped, chosen, bits)
        # Rounding up next to the dtype's largest value would make the dequantized weight infinite.
        levels -= levels.sign() * ((levels * chosen).abs() > largest)
        words = (levels + (1 << bits - 1)).byte().reshape(len(grouped), TILE, -1, 32 // bits)
        if bits == 4:
            words = words[..., :4] | words[..., 4:] << 4
        codes[first : first + step] = words.transpose(1, 2)
        scales[first : first + step] = chosen.squeeze(-1).transpose(1, 2)
    return QuantizedWeight(codes, scales, shape, bits, group_size)
