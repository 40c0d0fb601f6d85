"""The parameter that a quantized layer holds under the name `weight`."""

import copy
from collections.abc import Callable
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor, nn

from .._quantized import QuantizedWeight
from .._torch import refuse_sharing, span, tree_map_only, without_function_subclasses, wrapper_tensor, written_by
from ..stored import stored
from .arithmetic import look_up, project
from .callers import caller
from .values import Matrix, Values, warn_of_floats

aten = torch.ops.aten
BITS = {"int8": 8, "int4": 4}
_NO_MEMORY = "a quantized weight has no float memory to read or share. Use its .clone(), or its model's state_dict()."


class PackedWeight(Tensor):
    """A tensor with the float weight's shape, dtype and device, over `Values`.

    `linear` and `embedding` run on the codes. A view is another of these, over the same values. Any other read gets
    the floats that the codes stand for, and a write turns the values into floats, so that it holds exactly.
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

    # Tracers find the tensors inside by these names, and take no attribute but tensors and constants.
    codes = property(lambda self: self.store.matrix.codes)
    scales = property(lambda self: self.store.matrix.scales)
    dense = property(lambda self: self.store.matrix)
    transposed = property(lambda self: self.store.transposed)
    bits = property(lambda self: getattr(self.quantized, "bits", None))
    group_size = property(lambda self: getattr(self.quantized, "group_size", None))

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        store, matrix = self.store, self.store.matrix
        layout = None if isinstance(matrix, Tensor) else (matrix.shape, matrix.bits, matrix.group_size)
        return list(store.tensors()), (layout, store.dtype, store.transposed, self.storage_offset(), self.dtype)

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], rest: tuple[Any, ...], size: Any, stride: Any) -> Tensor:
        layout, dtype, transposed, offset, shown = rest
        matrix = QuantizedWeight(tensors["codes"], tensors["scales"], *layout) if layout else tensors["dense"]
        return PackedWeight(Values(matrix, dtype, transposed), _skeleton(size, stride, offset, shown))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is nn.functional.linear and len(args) > 1 and type(args[0]) is not cls:
            codes, bias = codes_of(args[1]), args[2] if len(args) > 2 else kwargs.get("bias")
            if codes is not None and not args[1].transposed and (bias is None or bias.ndim == 1):
                return project(args[0], codes, bias, args[1].dtype)
        with without_function_subclasses():
            return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # Inference mode leaves `linear`, `reshape` and their like whole, and those may or may not be views.
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if torch.Tag.inplace_view in op.tags and op is not aten.detach_.default:
            raise RuntimeError(
                f"{op.__name__.partition('.')[0]} cannot change the shape or the storage of a quantized weight. "
                "Nothing was changed. Assign a new tensor to its .data, or a new parameter to the layer."
            )
        if op.is_view and isinstance(args[0], cls):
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

    def floats(self) -> Tensor:
        """An ordinary tensor to read. Only values that are float already share its memory."""
        return self._within(self.store.floats())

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
            raise TypeError(f"the data of a quantized weight must be a tensor, and this is a {type(value).__name__}")
        if isinstance(value, PackedWeight) and value.whole:
            return self.rebind(value.store)
        old = self.store
        with torch.inference_mode(False):
            floats = (value.floats() if isinstance(value, PackedWeight) else value.detach()).contiguous()
        if self.quantized:
            comparable = floats.is_floating_point() and not floats.is_meta and not self.is_meta
            if comparable and torch.equal(floats, old.floats().to(floats)):  # a cast or a move, spelt by hand
                moved = old.converted(lambda each: each.to(floats.device))
                return self.rebind(Values(moved.matrix, floats.dtype, old.transposed))
            warn_of_floats()
        return self.rebind(Values(floats, floats.dtype, old.transposed))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            return self._assign(value)
        if name == "requires_grad" and value and self.quantized:
            if isinstance(self, nn.Parameter):
                self.store.keep_floats(self.store.floats())
            else:  # an alias, such as `weight.detach()`, which leaves the layer as it is
                self.rebind(Values(self.store.floats(), self.dtype, self.transposed))
        return super().__setattr__(name, value)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.requires_grad = requires_grad
        return self

    # Torch serves these from a tensor's own memory, and this one has none.

    def dequantize(self) -> Tensor:
        return self.clone()

    def tolist(self) -> Any:
        return self.floats().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.floats().numpy(force=force)
        if isinstance(self.store.matrix, Tensor):
            return array
        array.flags.writeable = False
        return array.view(_ReadOnly)

    def data_ptr(self) -> int:
        """For comparing weights. No memory lies at such an address, so reading there fails, and gives no noise."""
        if isinstance(self.store.matrix, Tensor):
            return self.floats().data_ptr()
        return (1 << 62 | id(self.store)) + int(self.storage_offset()) * self.itemsize

    def is_shared(self) -> bool:
        return all(each.is_shared() for each in self.store.tensors().values())

    def share_memory_(self) -> Self:
        for each in self.store.tensors().values():
            each.share_memory_()
        return self

    def _without_memory(self, *args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(_NO_MEMORY)

    __dlpack__ = storage = apply_ = map_ = map2_ = _without_memory

    def __repr__(self) -> str:  # type: ignore[override]
        kind = f"int{self.bits}" if self.bits else "float" if self.whole else "a view"
        return f"PackedWeight({kind}, size={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not self.quantized:
            return self.ordinary().__reduce_ex__(protocol)
        marks = {name: value for name, value in vars(self).items() if isinstance(value, bool) and name != "whole"}
        return unpickle_weight, (self.store.matrix, self.dtype, self.transposed, marks)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        # One of PEFT's `modules_to_save` is to learn, and PEFT looks in an adapter's file for every key of the copy.
        if not self.quantized or caller("peft", "ModulesToSaveWrapper.update"):
            return copy.deepcopy(self.ordinary())
        rebuild, parts = self.__reduce_ex__(2)
        return rebuild(*copy.deepcopy(parts, memo))


refuse_sharing(PackedWeight, _NO_MEMORY)


def packed_parameter(matrix: Matrix, dtype: torch.dtype, transposed: bool) -> nn.Parameter:
    with torch.inference_mode(False):
        return nn.Parameter(PackedWeight(Values(matrix, dtype, transposed)), requires_grad=False)


@stored
def unpickle_weight(matrix: QuantizedWeight, dtype: torch.dtype, transposed: bool, marks: dict[str, bool]) -> Tensor:
    """`marks` are the flags that torch and Transformers leave on a parameter."""
    with torch.inference_mode(False):
        weight = PackedWeight(Values(matrix, dtype, transposed))
    vars(weight).update(marks)
    return weight


def codes_of(weight: object) -> QuantizedWeight | None:
    """What a quantized weight holds; None for anything else. Dynamo can follow it."""
    if type(weight) is not PackedWeight:
        return None
    if not torch.compiler.is_dynamo_compiling():
        return weight.quantized
    if weight.bits is None:
        return None
    rows, columns = weight.shape
    shape = (columns, rows) if weight.transposed else (rows, columns)
    return QuantizedWeight(weight.codes, weight.scales, shape, weight.bits, weight.group_size)


class _ReadOnly(np.ndarray[Any, Any]):
    """A copy, where torch would share memory. NumPy's own refusal to write to it would not say why."""

    def __setitem__(self, index: Any, value: Any) -> None:
        _require_writable(self)
        super().__setitem__(index, value)

    def fill(self, value: Any) -> None:
        self[...] = value

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        for each in options.get("out", ()):
            _require_writable(each)
        inputs, options = tree_map_only(_ReadOnly, np.asarray, (inputs, options))
        return getattr(ufunc, method)(*inputs, **options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.array(self).__reduce_ex__(protocol)


def _require_writable(array: Any) -> None:
    if isinstance(array, _ReadOnly) and not array.flags.writeable:
        raise ValueError("this array is a read-only copy of a quantized weight. Write to the tensor itself.")


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def _skeleton(size: Any, stride: Any, offset: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(offset + span(size, stride), dtype=dtype, device="meta").as_strided(size, stride, offset)


def _embedding(weight: Tensor, ids: Tensor, *options: object) -> Tensor | None:
    if isinstance(weight, PackedWeight) and (codes := weight.quantized) and not weight.transposed:
        return look_up(codes, ids, weight.dtype)
    return None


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

    def unpacked(weight: PackedWeight) -> Tensor:
        if weight.store not in floats:
            floats[weight.store] = weight.store.floats()
        part = weight._within(floats[weight.store])
        weights[id(part)] = weight
        return part

    plain_args, plain_kwargs = tree_map_only(PackedWeight, unpacked, (args, kwargs))
    result = op(*plain_args, **plain_kwargs)
    for store in {each.store for each in written_by(op, args, kwargs) if isinstance(each, PackedWeight)}:
        # A write that changes nothing, such as DDP's first broadcast, leaves the codes.
        if store.matrix is not floats[store] and not floats[store].is_meta and not floats[store].equal(store.floats()):
            store.keep_floats(floats[store])
    return tree_map_only(Tensor, lambda each: weights.get(id(each), each), result)
