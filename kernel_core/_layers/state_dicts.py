"""Quantized weights in a state dict: three plain tensors each, and a tied one under its first name only.

A frozen float weight stands there as a view of itself, which takes writes and saves as an ordinary tensor. The codes
and scales of a frozen one stand as tensors that refuse writes.

The hooks sit on a quantized or frozen layer and on every module around it. Each looks at all that is inside its
module, so whichever part of a model is saved or loaded sees its own ties.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import ArgumentError
from .._frozen import FrozenWeight
from .._quantized import QuantizedWeight, quantize
from .._specs import dtype_name
from .._torch import module_tables, state_hook_tables
from ..stored import stored
from .callers import caller
from .packed import PackedWeight, codes_of, is_frozen
from .values import Matrix, Values

# After the weight's own key. The format takes that key itself, so that loading into a float layer fails on its shape,
# where a missing key might leave random weights behind.
SUFFIXES = {"format": "", "codes": "_codes", "scales": "_scales"}
# The scales go as their bits, since loaders cast every floating tensor to the model's dtype.
_DTYPES = {"format": torch.int64, "codes": torch.uint8, "scales": torch.int16}


def add_hooks(module: nn.Module) -> None:
    if save_hook not in state_hook_tables(module)[0].values():
        module.register_state_dict_post_hook(save_hook)
        module.register_load_state_dict_pre_hook(load_hook)


def remove_hooks(module: nn.Module) -> None:
    for table in state_hook_tables(module):
        for key in [key for key, each in table.items() if getattr(each, "hook", each) in (save_hook, load_hook)]:
            del table[key]


def entries(weight: QuantizedWeight, key: str, frozen: bool) -> dict[str, Tensor]:
    parts = {name: tensor.view(_DTYPES[name]) for name, tensor in weight.state_dict().items()}
    if frozen:
        parts = {name: PackedWeight(Values(each, each.dtype, False, frozen=True)) for name, each in parts.items()}
    return {key + SUFFIXES[name]: tensor for name, tensor in parts.items()}


def stored_matrix(state: Mapping[str, Any], key: str) -> Matrix | None:
    """The weight under `key`, which is float or the inverse of `entries`; None if there is no trace of one."""
    parts = {name: state[key + suffix] for name, suffix in SUFFIXES.items() if key + suffix in state}
    for name, tensor in parts.items():
        if not isinstance(tensor, Tensor):
            raise ArgumentError(f"{key}{SUFFIXES[name]} is a {type(tensor).__name__}, expected a tensor")
    if not parts or (parts.keys() == {"format"} and parts["format"].is_floating_point()):
        codes = codes_of(given := parts.get("format"))
        return FrozenWeight(codes).thaw() if codes and is_frozen(given) else codes or given
    if absent := [key + suffix for name, suffix in SUFFIXES.items() if name not in parts]:
        raise ArgumentError(f"{key}: a quantized weight came without {' and '.join(absent)}")
    for name, dtype in _DTYPES.items():
        if parts[name].dtype != dtype:
            # A loader has by now cast any floats to the model's dtype.
            came = "floating" if parts[name].is_floating_point() else dtype_name(parts[name].dtype)
            raise ArgumentError(
                f"{key}{SUFFIXES[name]} is {came}, expected {dtype_name(dtype)}. The "
                "tensors of a quantized weight hold bits, which a cast destroys: use the file as it was saved."
            )
    parts = {name: each.floats() if isinstance(each, PackedWeight) else each for name, each in parts.items()}
    try:
        return QuantizedWeight.from_state_dict(parts | {"scales": parts["scales"].view(torch.bfloat16)})
    except ArgumentError as error:
        raise ArgumentError(f"{key}: {error}") from None


def names_by_parameter(module: nn.Module, prefix: str = "") -> dict[Tensor, list[str]]:
    names: dict[Tensor, list[str]] = defaultdict(list)
    for name, parameter in module.named_parameters(remove_duplicate=False):
        names[parameter].append(prefix + name)
    return names


@stored
def save_hook(module: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
    if caller("accelerate", "cpu_offload", "disk_offload", "dispatch_model"):  # they put each value back as a parameter
        return
    for weight, keys in names_by_parameter(module, prefix).items():
        keys = [key for key in keys if key in state and state[key] is not weight]  # keep_vars asks for the parameter
        if not isinstance(weight, PackedWeight) or not keys:
            continue
        if (codes := weight.quantized) is None:
            if weight.store.frozen:
                continue
            state.update({key: state[key].floats() for key in keys if isinstance(state[key], PackedWeight)})
            continue
        if isinstance(state[keys[0]], PackedWeight) and state[keys[0]].store is weight.store:
            state.update(entries(codes, keys[0], weight.store.frozen))
        for key in keys[1:]:
            for suffix in SUFFIXES.values():
                state.pop(key + suffix, None)


@stored
def load_hook(module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any) -> None:
    """Loads the packed weights once all of them have passed their checks, and leaves torch nothing to do for them.

    A float state dict is rounded. One from a quantized model is followed: what it holds as floats stays exact.
    """
    names = names_by_parameter(module, prefix)
    for weight, keys in names.items():
        if isinstance(weight, PackedWeight):
            for key in keys:
                rest[1].extend(_gather(weight.store.arriving, state, key))  # torch's list of missing keys
    followed = any(key + SUFFIXES["codes"] in state for keys in names.values() for key in keys)
    plans: list[tuple[Tensor, list[str], Matrix]] = []
    try:
        for weight, keys in names.items():
            ours = isinstance(weight, PackedWeight) or any(key + SUFFIXES["codes"] in state for key in keys)
            if ours and any(state.get(key) is not weight for key in keys):
                matrix = _one_matrix(state, keys)
                if matrix is not None:
                    layer = module.get_submodule(keys[0].removeprefix(prefix).rpartition(".")[0])
                    plans.append((weight, keys, _fitted(matrix, weight, layer, keys[0], followed)))
    except ArgumentError as error:
        kind = weight.store.kind if isinstance(weight, PackedWeight) else "quantized"
        raise RuntimeError(f"cannot load a state dict into a {kind} {type(module).__name__}: {error}") from None
    for weight, keys, matrix in plans:
        if isinstance(weight, PackedWeight) and not weight.store.rounded and not followed:
            keys = [key for key in keys if key in state]  # torch reports a float tie's other names as missing
        if isinstance(weight, PackedWeight) and weight.whole:
            if metadata.get("assign_to_params_buffers"):
                dtype = matrix.dtype if isinstance(matrix, Tensor) else weight.dtype
                weight = _assigned(
                    module,
                    [key.removeprefix(prefix) for key in names[weight]],
                    weight,
                    weight.store.holding(matrix, dtype),
                )
            else:
                weight.store.overwrite(matrix)
            matrix = weight
        for key in keys:
            state[key] = matrix
            for suffix in filter(None, SUFFIXES.values()):
                state.pop(key + suffix, None)


def _assigned(module: nn.Module, names: list[str], old: PackedWeight, store: Values) -> Tensor:
    """A new parameter, as torch makes one: a layer outside `module` that was tied to the old one keeps that."""
    with torch.inference_mode(False):
        new = nn.Parameter(PackedWeight(store), old.requires_grad)
    vars(new).update(old._marks())
    for name in names:
        path, _, last = name.rpartition(".")
        module_tables(module.get_submodule(path))[0][last] = new
    return new


def _gather(earlier: dict[str, Tensor], state: dict[str, Any], key: str) -> list[str]:
    """Shards may part a weight's tensors, so they wait in `earlier` until all have come. Gives the absent keys."""
    parts = {suffix: state[key + suffix] for suffix in SUFFIXES.values() if key + suffix in state}
    if not parts or not all(isinstance(each, Tensor) for each in parts.values()):
        return []
    if not (parts.keys() == {""} and parts[""].is_floating_point()):
        parts = earlier | parts
        if absent := [key + suffix for suffix in SUFFIXES.values() if suffix not in parts]:
            earlier.update({suffix: state.pop(key + suffix).clone() for suffix in parts if key + suffix in state})
            return [each for each in absent if each != key]  # torch reports that one itself
        state.update({key + suffix: each for suffix, each in parts.items()})
    earlier.clear()
    return []


def _one_matrix(state: Mapping[str, Any], keys: list[str]) -> Matrix | None:
    given = {key: matrix for key in keys if (matrix := stored_matrix(state, key)) is not None}
    first = next(iter(given), None)
    for key, matrix in given.items():
        if matrix is not given[first] and not _same(matrix, given[first]):  # type: ignore[index]
            raise ArgumentError(
                f"{first} and {key} are one tied weight here, and the state dict has different values for them. "
                "Give one of the layers a parameter of its own first."
            )
    return given.get(first)  # type: ignore[arg-type]


def _same(a: Matrix, b: Matrix) -> bool:
    a, b = (each if isinstance(each, Tensor) else each.dequantize() for each in (a, b))
    return a.shape == b.shape and (a.is_meta or b.is_meta or a.equal(b.to(a)))


def _fitted(matrix: Matrix, weight: Tensor, layer: nn.Module, key: str, followed: bool) -> Matrix:
    """What `weight` is to hold."""
    codes = codes_of(weight)
    if isinstance(matrix, Tensor):
        if matrix.shape != weight.shape:
            raise ArgumentError(f"{key}: got the shape {list(matrix.shape)}, expected {list(weight.shape)}")
        matrix = matrix.floats(lent=is_frozen(weight)) if isinstance(matrix, PackedWeight) else matrix.detach()
        if codes and not followed:
            try:
                with torch.inference_mode(False):
                    rows = matrix.T if _is_transposed(weight, layer) else matrix.flatten(0, -2)
                    matrix = quantize(rows, codes.bits, codes.group_size)
            except ArgumentError as error:
                raise ArgumentError(f"{key}: {error}") from None
    else:
        transposed = _is_transposed(weight, layer)
        stacked = len(weight) if weight.ndim == 3 else 0
        shape = stacked_shape(weight) if stacked else tuple(weight.shape[:: -1 if transposed else 1])
        bits = codes.bits if codes else matrix.bits
        if (matrix.shape, matrix.bits) != (shape, bits):
            raise ArgumentError(f"{key}: got int{matrix.bits}{list(matrix.shape)}, expected int{bits}{list(shape)}")
        if not isinstance(weight, PackedWeight) or weight.requires_grad or not (weight.whole and weight.store.rounded):
            matrix = Values(matrix, weight.dtype, transposed, stacked=stacked).floats()
    if isinstance(weight, PackedWeight):
        weight.store.require_room(matrix)
    return matrix.contiguous() if isinstance(matrix, Tensor) else matrix


def stacked_shape(stack: Tensor) -> tuple[int, int]:
    """That of the codes for a stack of experts."""
    return stack.shape[0] * stack.shape[1], stack.shape[2]


def _is_transposed(weight: Tensor, layer: nn.Module) -> bool:
    """Whether the layer holds its weight as (inputs, outputs), as GPT-2's do."""
    if weight.ndim == 3:
        return False
    for witness in (weight, vars(layer).get("forward")):
        if witness is not None and hasattr(witness, "transposed"):
            return bool(witness.transposed)
    if isinstance(layer, (nn.Linear, nn.Embedding)):
        return False
    raise ArgumentError(f"it has a quantized weight for a {type(layer).__name__} that kernelize has left alone")
