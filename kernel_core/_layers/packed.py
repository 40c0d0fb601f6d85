"""The parameter that a quantized or frozen layer holds under the name `weight`."""

import copy
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from .. import ops
from .._frozen import FrozenWeight
from .._quantized import QuantizedWeight
from .._torch import (
    ORDINARY_TYPES,
    any_autocast,
    interception,
    never_compile_alone,
    refuse_sharing,
    span,
    tree_map_only,
    without_function_subclasses,
    wrapper_tensor,
    written_by,
)
from ..stored import stored
from .arithmetic import look_up, project, row
from .callers import called_by, caller
from .read_only import ReadOnly
from .values import Matrix, Values, warn_of_floats

aten = torch.ops.aten
BITS = {"int8": 8, "int4": 4}
# On a frozen parameter: whether it required a gradient before, and so is to require one once it is restored.
LEARNED = "_learned_before_freezing"
_SOURCE = "_copied_from"
_NO_MEMORY = "a {} weight has no float memory to read or share. Use its .clone(), or save its model's state_dict()."
# `fully_shard` verifies all parameters there, before it replaces any by its part of the floats.
_BEFORE_SHARDING = ("torch.distributed.fsdp", "_verify_managed_param")
_NO_SHARDS = (
    "fully_shard cannot shard a quantized weight, which would become float. Keep the codes whole on each rank: pass "
    "ignored_params={p for p in model.parameters() if not p.requires_grad} to each call."
)
# Their schemas do not say that they give views.
_UNDECLARED_VIEWS = (aten._unsafe_view.default, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default)


class PackedWeight(Tensor):
    """A tensor with the float weight's shape, dtype and device, over `Values`.

    `linear` and `embedding` run on the codes. A view is another of these, over the same values. Any other read gets
    the floats that the codes stand for, and a write turns the values into floats, so that it holds exactly.
    Frozen values stay frozen through a write, and no tensor or array that shares their memory is handed out.
    """

    store: Values
    whole: bool  # it shows all of the store, as that lies

    @staticmethod
    def __new__(cls, store: Values | Tensor, like: Tensor | None = None, *, requires_grad: bool = False) -> Any:
        """`like` has a view's sizes, strides, offset and dtype."""
        if isinstance(store, Tensor):  # `type(parameter)(tensor, requires_grad=...)`, as Accelerate replaces one
            return nn.Parameter(store, requires_grad)
        plain = torch.empty(store.shape, dtype=store.dtype, device="meta")
        self = wrapper_tensor(cls, plain if like is None else like, store.matrix.device)
        self.store, self.whole = store, like is None or _geometry(like) == _geometry(plain)
        return self

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    @property
    def quantized(self) -> QuantizedWeight | None:
        """The codes, if this is still what they stand for."""
        matrix = self.store.matrix
        return matrix if self.whole and type(matrix) is QuantizedWeight else None

    def operand(self) -> tuple[Matrix, torch.dtype, bool, int] | None:
        """For a recorded program: what ops take in its place, its dtype, and how it differs from that in shape."""
        store = self.store
        matrix = store.matrix
        if type(matrix) is QuantizedWeight or store.frozen:
            return (matrix, store.dtype, store.transposed, store.stacked) if self.whole else None
        return (matrix, store.dtype, False, 0) if self.whole and not self.requires_grad else None

    # Tracers find the tensors inside by these names, and take no attribute but tensors and constants.
    codes = property(lambda self: self.store.matrix.codes)
    scales = property(lambda self: self.store.matrix.scales)
    dense = property(lambda self: self.store.matrix)
    copy_of_codes = property(lambda self: self.codes.clone())
    copy_of_scales = property(lambda self: self.scales.clone())
    copy_of_dense = property(lambda self: self.dense.clone())
    has_frozen_floats = property(lambda self: self.whole and self.store.frozen and not self.quantized)
    transposed = property(lambda self: self.store.transposed)
    lies_as_codes = property(lambda self: not (self.store.transposed or self.store.stacked))
    bits = property(lambda self: getattr(self.quantized, "bits", None))
    group_size = property(lambda self: getattr(self.quantized, "group_size", None))

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        store, matrix = self.store, self.store.matrix
        layout = None if isinstance(matrix, Tensor) else (matrix.shape, matrix.bits, matrix.group_size)
        rest = layout, store.dtype, store.transposed, self.storage_offset(), self.dtype, store.frozen, store.stacked
        # These would become an exported program's parameters, which anyone may write to.
        prefix = "copy_of_" if store.frozen and called_by("torch", "UnwrapTensorSubclass.") else ""
        return [prefix + name for name in store.tensors()], rest

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], rest: tuple[Any, ...], size: Any, stride: Any) -> Tensor:
        layout, dtype, transposed, offset, shown, *later = rest
        frozen, stacked = [*later, 0, 0][:2]  # older exported programs lack these
        tensors = {name.removeprefix("copy_of_"): each for name, each in tensors.items()}
        matrix = QuantizedWeight(tensors["codes"], tensors["scales"], *layout) if layout else tensors["dense"]
        store = Values(matrix, dtype, transposed, bool(frozen), stacked=stacked)
        return PackedWeight(store, _skeleton(size, stride, offset, shown))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is nn.functional.linear and len(args) > 1 and type(args[0]) is not cls:
            codes, bias = codes_of(args[1]), args[2] if len(args) > 2 else kwargs.get("bias")
            if codes is not None and args[1].lies_as_codes and (bias is None or bias.ndim == 1):
                return project(args[0], codes, bias, args[1].dtype)
            floats = frozen_floats_of(args[1], False)
            if floats is not None and _suits_linear(args[0], floats, bias):
                return ops.linear(args[0], floats, bias)
        elif function is nn.functional.embedding and len(args) == 2:
            floats = frozen_floats_of(args[1], False)
            if floats is not None and kwargs.get("max_norm") is None:
                return function(args[0], floats, **kwargs)
            if kwargs.get("max_norm") is None and (rows := _eager_rows(args[1], args[0])) is not None:
                return rows
        elif not torch.compiler.is_dynamo_compiling() and called_by(*_BEFORE_SHARDING) and args[0].quantized:
            raise RuntimeError(_NO_SHARDS)
        with without_function_subclasses():
            return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # Inference mode leaves `linear`, `reshape` and their like whole, and those may or may not be views.
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if torch.Tag.inplace_view in op.tags and op is not aten.detach_.default:
            kind = next(each.store.kind for each in (*args, *kwargs.values()) if isinstance(each, cls))
            raise RuntimeError(
                f"{op.__name__.partition('.')[0]} cannot change the shape or the storage of a {kind} weight. "
                "Nothing was changed. Assign a new tensor to its .data, or a new parameter to the layer."
            )
        if (op.is_view or op in _UNDECLARED_VIEWS) and isinstance(args[0], cls):
            return args[0]._view(op, args[1:], kwargs)
        if op in _ON_CODES and not kwargs and (result := _ON_CODES[op](*args)) is not None:
            return result
        return _on_floats(op, args, kwargs)

    def _view(self, op: Any, args: Any, kwargs: Any) -> Any:
        with torch.inference_mode(self.is_inference()):  # a view shares its base's version counter
            base = torch.empty(self.store.shape, dtype=self.store.dtype, device="meta")
            views = op(self._within(base), *args, **kwargs)
            return tree_map_only(Tensor, lambda view: PackedWeight(self.store, view), views)

    def _within(self, floats: Tensor) -> Tensor:
        """This tensor's part of all the values."""
        if self.whole:
            return floats
        floats = floats if floats.dtype == self.dtype else floats.view(self.dtype)
        return floats.as_strided(self.shape, self.stride(), floats.storage_offset() + self.storage_offset())

    def floats(self, *, lent: bool = False) -> Tensor:
        """An ordinary tensor to read. Only open floats share its memory, and frozen ones if it is `lent`."""
        return self._within(self.store.floats(lent=lent))

    def ordinary(self) -> Tensor:
        """`floats`, as a parameter if this is one."""
        floats = self.floats().detach()
        return nn.Parameter(floats, self.requires_grad) if isinstance(self, nn.Parameter) else floats

    def rebind(self, store: Values) -> None:
        """Show other values, as assigning `.data` does: earlier views keep the old ones."""
        with torch.inference_mode(False):
            new = PackedWeight(store)
        if store.matrix.device != self.device and "meta" in (store.matrix.device.type, self.device.type):
            new.requires_grad = self.requires_grad
            vars(self).update(vars(new))
            vars(new).update(vars(self))
            torch.utils.swap_tensors(self, new)
        else:
            Tensor.data.__set__(self, new)  # type: ignore[attr-defined]
            vars(self).update(vars(new))

    def _assign(self, value: Tensor) -> None:
        if not isinstance(value, Tensor):
            came = type(value).__name__
            raise TypeError(f"the data of a {self.store.kind} weight must be a tensor, and this is a {came}")
        old = self.store
        if isinstance(value, PackedWeight) and value.whole and not (value.store.frozen and self.requires_grad):
            return self.rebind(value.store)
        with torch.inference_mode(False):
            floats = (value.floats() if isinstance(value, PackedWeight) else value.detach()).contiguous()
        if self.quantized:
            comparable = floats.is_floating_point() and not floats.is_meta and not self.is_meta
            if comparable and torch.equal(floats, old.floats().to(floats)):  # a cast or a move, spelt by hand
                moved = old.converted(lambda each: each.to(floats.device))
                return self.rebind(old.holding(moved.matrix, floats.dtype))
            warn_of_floats()
        if old.frozen and floats.ndim != 2:  # no layer's weight, but a wrapper's placeholder, say
            old = Values(floats, floats.dtype, old.transposed, rounded=old.rounded)
        return self.rebind(old.holding(floats, floats.dtype))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            return self._assign(value)
        if name == "requires_grad" and value and (self.quantized or self.store.frozen):
            if isinstance(self, nn.Parameter):
                self.store.open_to_learn()
            else:  # an alias, such as `weight.detach()`, which leaves the layer as it is
                vars(self)[_SOURCE] = weakref.ref(self.store) if self.whole and self.store.owner else None
                self.rebind(Values(self.floats().contiguous(), self.dtype, self.transposed, rounded=self.store.rounded))
        source = vars(self).pop(_SOURCE, None) if name == "_is_param" else None
        if source and (store := source()) and not caller("torch", "Module._load_from_state_dict"):
            store.open_to_learn()  # `nn.Parameter(weight.data)` is to share the layer's values, and to learn
            self.rebind(store)
        if name == "requires_grad" and vars(self).get(LEARNED) and not caller("torch", "Module._load_from_state_dict"):
            vars(self)[LEARNED] = False  # the later wish holds
        return super().__setattr__(name, value)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.requires_grad = requires_grad
        return self

    # Torch serves these from a tensor's own memory, and this one has none.

    def dequantize(self) -> Tensor:
        return self.clone()

    def tolist(self) -> Any:
        return self.floats(lent=True).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.floats().numpy(force=force)
        if self.store.is_open:
            return array
        array.flags.writeable = False
        return array.view(ReadOnly)

    def data_ptr(self) -> int:
        """For comparing weights. No memory lies at such an address, so reading there fails, and gives no noise."""
        store = self.store
        if store.is_open:
            return self.floats().data_ptr()
        if store.frozen and isinstance(store.matrix, Tensor) and called_by("safetensors"):  # which only reads
            if not store.transposed or store.owner is None:
                return self.floats(lent=True).data_ptr()
            copies = vars(self).setdefault("_copies_being_saved", weakref.WeakKeyDictionary())
            return int(copies.setdefault(store.owner, self.floats()).data_ptr())
        return (1 << 62 | id(store)) + int(self.storage_offset()) * self.itemsize

    def storage(self) -> Any:
        matrix = self.store.matrix
        if isinstance(matrix, Tensor) and (self.store.is_open or called_by("safetensors") or called_by("accelerate")):
            return matrix.untyped_storage()  # by which those tell tied weights
        raise RuntimeError(_NO_MEMORY.format(self.store.kind))

    def is_shared(self) -> bool:
        return all(each.is_shared() for each in self.store.tensors().values())

    def share_memory_(self) -> Self:
        self.store.converted(Tensor.share_memory_)
        return self

    def _without_memory(self, *args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(_NO_MEMORY.format(self.store.kind))

    __dlpack__ = apply_ = map_ = map2_ = _without_memory

    def __repr__(self) -> str:  # type: ignore[override]
        kind = f"int{self.bits}" if self.bits else "float" if self.whole else "a view"
        kind += ", frozen" * self.store.frozen
        return f"PackedWeight({kind}, size={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._is_frozen_parameter():
            sent = caller("multiprocessing", "ForkingPickler.dumps", "dump") is not None
            if sent:  # torch would move it to shared memory in any case
                self.share_memory_()
            return unpickle_frozen, (self.store.matrix, self.dtype, self.transposed, self._marks(), sent)
        if self.store.frozen and not isinstance(self, nn.Parameter):  # as in a state dict, which any program may load
            return self.floats(lent=caller("torch", "_save") is not None).__reduce_ex__(protocol)
        if not self.quantized:
            return self.ordinary().__reduce_ex__(protocol)
        stacked = [self.store.stacked] if self.store.stacked else []
        return unpickle_weight, (self.store.matrix, self.dtype, self.transposed, self._marks(), *stacked)

    def _is_frozen_parameter(self) -> bool:
        return self.whole and self.store.owner is not None and isinstance(self, nn.Parameter)

    def _marks(self) -> dict[str, bool]:
        return {name: value for name, value in vars(self).items() if isinstance(value, bool) and name != "whole"}

    def __copy__(self) -> Any:
        """An alias, as for any tensor."""
        alias = self.detach()
        return nn.Parameter(alias, self.requires_grad) if isinstance(self, nn.Parameter) else alias

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        # One of PEFT's `modules_to_save` is to learn, and PEFT looks in an adapter's file for every key of the copy.
        stays = self._is_frozen_parameter() if self.store.frozen else self.quantized
        if not stays or caller("peft", "ModulesToSaveWrapper.update"):
            return copy.deepcopy(self.ordinary())
        if self.store.frozen:
            return unpickle_frozen(self.store.matrix, self.dtype, self.transposed, self._marks(), False)
        rebuild, parts = self.__reduce_ex__(2)
        return rebuild(*copy.deepcopy(parts, memo))


never_compile_alone(PackedWeight.__torch_function__, PackedWeight.__torch_dispatch__)
refuse_sharing(PackedWeight, _NO_MEMORY.format("frozen or quantized"))


def packed_parameter(matrix: Matrix, dtype: torch.dtype, transposed: bool, stacked: int = 0) -> nn.Parameter:
    with torch.inference_mode(False):
        return nn.Parameter(PackedWeight(Values(matrix, dtype, transposed, stacked=stacked)), requires_grad=False)


@stored
def unpickle_weight(
    matrix: QuantizedWeight, dtype: torch.dtype, transposed: bool, marks: dict[str, bool], stacked: int = 0
) -> Tensor:
    """`marks` are the flags that torch and Transformers leave on a parameter."""
    with torch.inference_mode(False):
        weight = PackedWeight(Values(matrix, dtype, transposed, stacked=stacked))
    vars(weight).update(marks)
    return weight


@stored
def unpickle_frozen(matrix: Matrix, dtype: torch.dtype, transposed: bool, marks: dict[str, bool], sent: bool) -> Tensor:
    """`matrix` is (outputs, inputs). One that was `sent` lies in shared memory, where neither process may change it."""
    store = Values(matrix, dtype, transposed)
    store.own(FrozenWeight._owning(matrix) if sent and store.is_shared() else FrozenWeight(matrix))
    with torch.inference_mode(False):
        weight = PackedWeight(store)
    vars(weight).update(marks)
    return weight


def is_frozen(weight: object) -> bool:
    return isinstance(weight, PackedWeight) and weight.store.frozen


def frozen_floats_of(weight: Any, transposed: bool) -> Tensor | None:
    """The private (outputs, inputs) of a frozen float weight that lies so; else None. Dynamo can follow it."""
    if type(weight) is not PackedWeight:
        return None
    if torch.compiler.is_dynamo_compiling():
        return weight.dense if weight.has_frozen_floats and weight.transposed == transposed else None
    store, matrix = weight.store, weight.store.matrix
    fits = store.frozen and weight.whole and store.transposed == transposed
    return matrix if fits and type(matrix) is not QuantizedWeight else None  # type: ignore[return-value]


def _suits_linear(x: Any, weight: Tensor, bias: Tensor | None) -> bool:
    """Torch serves, or has its own error for, all other calls."""
    if type(x) not in ORDINARY_TYPES or x.layout != torch.strided or x.is_nested or x.device != weight.device:
        return False
    fits = x.shape[-1:] == weight.shape[1:] and (bias is None or bias.shape == weight.shape[:1])
    return fits and (x.dtype == weight.dtype or any_autocast())


def codes_of(weight: object) -> QuantizedWeight | None:
    """What a quantized weight holds; None for anything else. Dynamo can follow it."""
    if type(weight) is not PackedWeight:
        return None
    if not torch.compiler.is_dynamo_compiling():
        return weight.quantized
    if weight.bits is None:
        return None
    rows, columns = weight.shape[0] * weight.shape[1] if weight.ndim == 3 else weight.shape[0], weight.shape[-1]
    shape = (columns, rows) if weight.transposed else (rows, columns)
    return QuantizedWeight(weight.codes, weight.scales, shape, weight.bits, weight.group_size)


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def _skeleton(size: Any, stride: Any, offset: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(offset + span(size, stride), dtype=dtype, device="meta").as_strided(size, stride, offset)


def _embedding(weight: Tensor, ids: Tensor, *options: object) -> Tensor | None:
    if isinstance(weight, PackedWeight) and (codes := weight.quantized) and weight.lies_as_codes:
        return look_up(codes, ids, weight.dtype)
    return None


def _eager_rows(weight: Any, ids: Any) -> Tensor | None:
    """The way through `__torch_dispatch__` would add a twentieth to a step of decoding."""
    if torch.compiler.is_dynamo_compiling() or type(ids) is not Tensor or interception() or not ids.is_cpu:
        return None
    codes = codes_of(weight)
    if codes is None or codes.bits != 8 or ids.dtype is not torch.int64 or not weight.lies_as_codes:
        return None
    if ids.numel() != 1:
        return look_up(codes, ids, weight.store.dtype, by_words=True) if ids.numel() and weight.is_cpu else None
    index = int(ids)
    return row(codes, index, weight.store.dtype).view(*ids.shape, -1) if 0 <= index < codes.shape[0] else None


def _copy(target: Tensor, source: Tensor, *options: object) -> Tensor | None:
    """One quantized weight into another stays quantized."""
    if not isinstance(target, PackedWeight) or not isinstance(source, PackedWeight):
        return None
    if not (target.whole and source.whole) or (target.shape, target.transposed) != (source.shape, source.transposed):
        return None
    if source.store is not target.store:
        if not (target.quantized and source.quantized):
            return None
        target.store.overwrite(source.store.matrix)
    return target


_ON_CODES: dict[Any, Callable[..., Tensor | None]] = {
    aten.embedding.default: _embedding,
    aten.copy_.default: _copy,
    aten.detach_.default: lambda weight: weight,
}


def _on_floats(op: Any, args: Any, kwargs: Any) -> Any:
    """Run the op on floats, and keep those that it changed."""
    floats: dict[Values, Tensor] = {}
    weights: dict[int, PackedWeight] = {}
    parts: list[tuple[Tensor, tuple[Any, ...]]] = []
    written = {each.store for each in written_by(op, args, kwargs) if isinstance(each, PackedWeight)}

    def unpacked(weight: PackedWeight) -> Tensor:
        if weight.store.frozen and op.namespace == "c10d":  # these write later, and do not declare it
            raise RuntimeError(
                "torch.distributed cannot take a frozen weight. Give it a .clone(), and copy_ that back."
            )
        if weight.store not in floats:
            floats[weight.store] = weight.store.floats(lent=weight.store not in written)
        part = weight._within(floats[weight.store])
        part = part.detach() if weight.store in written else part  # `out=` may resize it
        weights[id(part)] = weight
        parts.append((part, _geometry(part)))
        return part

    def returned(tensor: Tensor) -> Tensor:
        """A sparse tensor, for one, may be built on the memory that it was given."""
        lent = [each.untyped_storage() for store, each in floats.items() if store.frozen]
        if id(tensor) in weights or not lent or type(tensor) is not Tensor:
            return weights.get(id(tensor), tensor)
        return (
            tensor.clone()
            if tensor.layout != torch.strided or any(tensor.untyped_storage() is each for each in lent)
            else tensor
        )

    plain_args, plain_kwargs = tree_map_only(PackedWeight, unpacked, (args, kwargs))
    result = op(*plain_args, **plain_kwargs)
    for part, geometry in parts if written else ():
        if _geometry(part) != geometry:
            kind = weights[id(part)].store.kind
            raise RuntimeError(
                f"out= cannot change the shape of a {kind} weight from {list(geometry[0])} to {list(part.shape)}"
            )
    changed = [store for store in written if _differs(store, floats[store])]
    for store in changed:
        store.require_room(floats[store])
    for store in changed:
        store.keep_floats(floats[store])
    return tree_map_only(Tensor, returned, result)


def _differs(store: Values, floats: Tensor) -> bool:
    """A write that changes nothing, such as DDP's first broadcast, leaves the codes and the packs."""
    if store.frozen and store.owner is None:
        return True
    if store.is_open or floats.is_meta:
        return False
    if store.frozen and isinstance(store.matrix, Tensor):
        return not floats.view(torch.uint8).equal(store.floats(lent=True).view(torch.uint8))
    return not floats.equal(store.floats())
