"""What a quantized layer holds under the name `weight`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from .. import ops
from .._errors import ArgumentError, bad_argument
from .._quantized import TILE, QuantizedWeight, quantize
from .._torch import module_tables

# A layer's entries in a state dict, after "weight". The format takes the float weight's own key, so that loading into
# a float layer fails on its shape, where a missing key might leave random weights behind.
SUFFIXES = {"format": "", "codes": "_codes", "scales": "_scales"}


def _on_the_matrix(operator: str) -> Callable[..., Any]:
    return lambda packed, *others: getattr(packed.dequantize(), operator)(*_dequantized(others))


class PackedWeight(nn.Module):
    """A `QuantizedWeight` that follows its model's moves, and ignores its casts.

    Code that reads a layer's weight still works: `dtype`, `shape` and `device` are the float matrix's, `linear` and
    `embedding` run on the codes, and any other torch function or tensor attribute gets the dequantized matrix.
    """

    codes: Tensor
    scales: Tensor
    requires_grad, ndim = False, 2

    def __init__(self, weight: QuantizedWeight, dtype: torch.dtype, transposed: bool = False) -> None:
        super().__init__()
        self.dtype, self.transposed = dtype, transposed
        self.register_buffer("codes", weight.codes, persistent=False)
        self.register_buffer("scales", weight.scales, persistent=False)
        self.last = weight

    def held(self) -> QuantizedWeight:
        buffers = module_tables(self)[1]
        if buffers["codes"] is not self.last.codes or buffers["scales"] is not self.last.scales:
            self.last = replace(self.last, codes=buffers["codes"], scales=buffers["scales"])
        return self.last

    @property
    def bits(self) -> int:
        return self.last.bits

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.last.shape[:: -1 if self.transposed else 1])

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def dequantize(self) -> Tensor:
        matrix = self.held().dequantize(self.dtype)
        return matrix.T if self.transposed else matrix

    def project(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if x.is_floating_point() and x.itemsize < self.dtype.itemsize:  # a layer that a half model keeps in float32
            x = x.to(self.dtype)
        return ops.quantized_linear(x, self.held(), bias, quantize_input=True)

    def row(self, index: int) -> Tensor:
        """`look_up` for one 8-bit row that is known to exist, in a third of the torch calls."""
        weight, (tile, lane) = self.held(), divmod(index, TILE)
        scales = weight.scales[tile, :, lane, None].float()
        levels = weight.codes[tile, :, lane].float().view(-1, weight.group_size)
        return levels.sub_(128).mul_(scales).view(-1)[: weight.shape[1]].to(self.dtype)

    def look_up(self, ids: Tensor) -> Tensor:
        weight = self.held()
        rows, width = weight.shape
        if ids.dtype not in (torch.int32, torch.int64):
            raise bad_argument("input", f"a tensor of {ids.dtype}", "token ids, in int64 or int32", of="embedding")
        flat = ids.reshape(-1)
        # Indexing alone would let negative ids wrap round, and those in the last tile's padding through.
        flat = torch.arange(rows, device=ids.device).index_select(0, flat)
        tile, lane = flat // TILE, flat % TILE
        codes = weight.codes[tile, :, lane]
        if weight.bits == 4:
            codes = torch.cat((codes & 15, codes >> 4), dim=-1)
        groups = weight.scales.shape[1]
        levels = codes.float().view(-1, groups, weight.group_size) - (1 << weight.bits - 1)
        values = (levels * weight.scales[tile, :, lane].unsqueeze(-1)).flatten(1)[:, :width]
        return values.to(self.dtype).reshape(*ids.shape, width)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if len(args) > 1 and type(weight := args[1]) is PackedWeight and not weight.transposed:
            if function is nn.functional.embedding and kwargs.get("max_norm") is None:
                return weight.look_up(args[0])
            if function is nn.functional.linear:
                return weight.project(args[0], args[2] if len(args) > 2 else kwargs.get("bias"))
        name = getattr(function, "__name__", "")
        if name.endswith("_") and not name.endswith("__") and type(args[0] if args else kwargs.get("tensor")) is cls:
            raise _read_only(name)
        return function(*_dequantized(args), **{name: _dequantized(value) for name, value in kwargs.items()})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            return super().__getattr__(name)
        if name.endswith("_") or name == "data":
            raise _read_only(name, AttributeError)
        return getattr(self.dequantize(), name)

    __getitem__, __neg__, __pow__ = map(_on_the_matrix, ("__getitem__", "__neg__", "__pow__"))
    __add__, __sub__, __mul__ = map(_on_the_matrix, ("__add__", "__sub__", "__mul__"))
    __radd__, __rsub__, __rmul__ = map(_on_the_matrix, ("__radd__", "__rsub__", "__rmul__"))
    __truediv__, __matmul__, __rmatmul__ = map(_on_the_matrix, ("__truediv__", "__matmul__", "__rmatmul__"))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.dtype = fn(torch.empty(0, dtype=self.dtype, device=self.device)).dtype
        codes = fn(self.codes)
        if codes.dtype == torch.uint8:
            scales = fn(self.scales.view(torch.int16)).view(torch.bfloat16)
        else:  # `Module.type` casts integers too
            codes, scales = self.codes.to(codes.device), self.scales.to(codes.device)
        self.codes, self.scales = codes, scales
        self.held()
        return self

    def extra_repr(self) -> str:
        return f"{tuple(self.shape)}, int{self.bits}"


def _read_only(name: str, kind: type[Exception] = RuntimeError) -> Exception:
    return kind(f"'{name}' would write to a quantized weight. Change the float model, and then quantize it.")


def _dequantized(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_dequantized, value))
    return value.dequantize() if type(value) is PackedWeight else value


def attach(packed: PackedWeight, owner: nn.Module, sharers: list[nn.Module]) -> None:
    """Only the owner registers the weight, so a state dict holds it once, as safetensors requires."""
    for module in (owner, *sharers):
        del module.weight
    for module in sharers:
        vars(module)["weight"] = packed
        module.register_load_state_dict_pre_hook(_ignore_copy)
    packed.train(owner.training)
    owner.weight = packed
    owner.register_state_dict_post_hook(_save)
    owner.register_load_state_dict_pre_hook(_load)


def saved(weight: QuantizedWeight) -> dict[str, Tensor]:
    """By suffix. The scales go as their bits, since loaders cast every floating tensor to the model's dtype."""
    tensors = weight.state_dict()
    tensors["scales"] = tensors["scales"].view(torch.int16)
    return {SUFFIXES[name]: tensor for name, tensor in tensors.items()}


def loaded(tensors: dict[str, Tensor], key: str, shape: tuple[int, int], bits: int) -> QuantizedWeight:
    """The inverse of `saved`, checked against the layer that `key` names."""
    parts = {name: tensors[suffix] for name, suffix in SUFFIXES.items()}
    if parts["scales"].dtype == torch.int16:
        parts["scales"] = parts["scales"].view(torch.bfloat16)
    try:
        weight = QuantizedWeight.from_state_dict(parts)
    except ArgumentError as error:
        raise ArgumentError(f"{key}: {error}") from None
    if (weight.shape, weight.bits) != (shape, bits):
        raise ArgumentError(f"{key}: got int{weight.bits}{list(weight.shape)}, expected int{bits}{list(shape)}")
    return weight


def _save(module: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
    if isinstance(module.weight, PackedWeight):
        state.update({f"{prefix}weight{suffix}": each for suffix, each in saved(module.weight.held()).items()})


def _ignore_copy(module: nn.Module, state: dict[str, Any], prefix: str, *rest: object) -> None:
    """A float state dict holds a tied weight under each of its names."""
    if isinstance(module.weight, PackedWeight):
        state.pop(f"{prefix}weight", None)


def _load(module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *lists: Any) -> None:
    _, missing, _, errors = lists
    packed, key = module.weight, f"{prefix}weight"
    if not isinstance(packed, PackedWeight):
        return
    old = packed.held()
    tensors = {suffix: state.pop(key + suffix) for suffix in SUFFIXES.values() if key + suffix in state}
    if not tensors:
        missing.extend(key + suffix for suffix in SUFFIXES.values())
        return
    try:
        if tensors.keys() == {""} and tensors[""].is_floating_point():
            if tensors[""].shape != packed.shape:
                raise ArgumentError(f"{key}: got the shape {list(tensors[''].shape)}, expected {list(packed.shape)}")
            new = quantize(tensors[""].T if packed.transposed else tensors[""], old.bits, old.group_size)
        elif len(tensors) < len(SUFFIXES):
            absent = " and ".join(key + suffix for suffix in SUFFIXES.values() if suffix not in tensors)
            raise ArgumentError(f"{key}: a quantized weight came without {absent}")
        else:
            new = loaded(tensors, key, old.shape, old.bits)
    except ArgumentError as error:
        errors.append(str(error))
        return
    if not metadata.get("assign_to_params_buffers"):
        new = replace(new, codes=new.codes.to(old.device, copy=True), scales=new.scales.to(old.device, copy=True))
    packed.last, packed.codes, packed.scales = new, new.codes, new.scales
