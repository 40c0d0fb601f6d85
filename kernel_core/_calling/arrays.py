"""NumPy and DLPack arrays in, and results of the same kind out."""

import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from .._errors import ArgumentError, bad_argument, kind_of
from .._ops.arguments import Arguments
from .._ops.op import Op
from .._specs import TensorSpec

_SHAREABLE = frozenset(np.dtype(code) for code in "?bBhHiIlLqQefdFD")


class Converted:
    """A call's arguments with each array as a tensor, and the way back."""

    def __init__(self, op: Op, arguments: Arguments) -> None:
        self.arguments = dict(arguments)
        self.changed = False
        self._op = op
        self._first: tuple[str, Any] | None = None
        self._write_backs: list[Callable[[], None]] = []
        for parameter in op.parameters:
            name, value = parameter.name, arguments[parameter.name]
            if parameter.kind != "tensor":
                if isinstance(value, np.generic) and value.dtype in _SHAREABLE:  # as a built-in it has a cache key
                    self.arguments[name], self.changed = value.item(), True
            else:
                if parameter.many and isinstance(value, (list, tuple)):
                    self.arguments[name] = [self._tensor(name, item) for item in value]
                elif value is not None:
                    self.arguments[name] = self._tensor(name, value)

    def _tensor(self, name: str, value: Any) -> Any:
        """Anything that is no array passes, for the op's check to refuse."""
        self._first = self._first or (name, value)
        if isinstance(value, (torch.Tensor, TensorSpec)):
            return value
        if isinstance(value, (np.ndarray, np.generic)):
            self.changed = True
            return self._from_numpy(name, value)
        if hasattr(type(value), "__dlpack__"):
            self.changed = True
            return self._from_dlpack(name, value)
        return value

    def _from_numpy(self, name: str, given: Any) -> torch.Tensor:
        masked = sys.modules.get("numpy.ma")
        if masked and isinstance(given, masked.MaskedArray) and masked.is_masked(given):
            raise self._refusal(name, "a masked array", "a plain one, since the mask would be lost: use .filled()")
        array = original = np.asarray(given)
        mutated = name in self._op.mutates
        if mutated and not (array.flags.writeable and isinstance(given, np.ndarray)):
            raise self._refusal(name, "a read-only array", "a writable one, since the op writes to it")
        bfloat16 = array.dtype not in _SHAREABLE and array.dtype.name == "bfloat16"
        native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
        if not bfloat16 and native not in _SHAREABLE:
            raise self._refusal(name, f"an array of {array.dtype}", "a dtype that torch has, such as float32")
        size = array.itemsize
        if not (array.dtype.isnative and array.flags.aligned) or any(step < 0 or step % size for step in array.strides):
            array = np.array(array, dtype=native, order="C")
            if mutated:
                self._write_backs.append(partial(np.copyto, original, array))
        if bfloat16:
            array = array.view(np.uint16)
        if not array.flags.writeable:
            # Torch warns of read-only memory. No kernel writes to this argument, so it gets a writable view.
            interface = dict(array.__array_interface__, data=(array.__array_interface__["data"][0], False))
            array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
        try:
            tensor = torch.from_numpy(array)
        except TypeError:  # NumPy's two names for a 64-bit integer compare equal, and torch knows only one
            tensor = torch.from_numpy(array.view(array.dtype.str))
        return tensor.view(torch.bfloat16) if bfloat16 else tensor

    def _from_dlpack(self, name: str, array: Any) -> torch.Tensor:
        if name in self._op.mutates and hasattr(array, "at"):
            raise self._refusal(name, f"an immutable {type(array).__name__}", "a writable array: the op writes to it")
        try:
            # Torch cannot take negative strides, and NumPy can; so host memory goes through NumPy where it is able.
            host = np.from_dlpack(array) if array.__dlpack_device__()[0] == 1 else None
        except Exception:
            host = None
        if host is not None:
            return self._from_numpy(name, host)
        try:
            return torch.utils.dlpack.from_dlpack(array)
        except Exception as error:
            came = f"{kind_of(array)} that DLPack cannot share ({error})"
            raise self._refusal(name, came, "an array with its data in one place") from error

    def _refusal(self, name: str, came: str, expected: str) -> ArgumentError:
        return bad_argument(name, came, expected, of=self._op.name)

    def result(self, result: Any) -> Any:
        """The op's result in the kind of the first array."""
        for write_back in self._write_backs:
            write_back()
        return _like(self._op, *self._first, result) if self._first else result


def shared_with_numpy(
    op: Op, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Callable[[], Any] | None:
    """A short cut for the usual NumPy call: the first argument an array, and the arrays ones that torch can share.

    A large kernel empties the CPU's caches, after which binding names and checking layouts would cost a tenth of it.
    """
    if not args or type(args[0]) is not np.ndarray:
        return None
    tensors = list(args)
    try:
        for index, (parameter, value) in enumerate(zip(op.parameters, args, strict=False)):
            if type(value) is np.ndarray:
                if parameter.kind != "tensor" or not value.flags.behaved:
                    return None
                tensors[index] = torch.from_numpy(value)
    except (TypeError, ValueError):
        return None
    return lambda: _like(op, op.parameters[0].name, args[0], call(*tensors, **kwargs))


def _like(op: Op, name: str, first: Any, result: Any) -> Any:
    """The result in the kind of `first`, the argument `name`."""
    if type(result) is tuple:
        return tuple([_like(op, name, first, each) for each in result])
    is_numpy = isinstance(first, (np.ndarray, np.generic))
    if not isinstance(result, torch.Tensor) or not (is_numpy or hasattr(first, "__array_namespace__")):
        return result
    if result.requires_grad:
        expected = "a torch tensor: another argument needs a gradient, which the result would lose"
        raise bad_argument(name, kind_of(first), f"{expected}. Or call under torch.no_grad()", of=op.name)
    if not is_numpy:
        return first.__array_namespace__().from_dlpack(result)
    if result.dtype != torch.bfloat16:
        try:
            return result.numpy()
        except RuntimeError:  # an outsider's op may return a lazily conjugated tensor
            return result.numpy(force=True)
    try:
        import ml_dtypes
    except ImportError:
        expected = "a tensor: NumPy needs ml_dtypes for a bfloat16 result"
        raise bad_argument(name, "a NumPy array", expected, of=op.name) from None
    return result.view(torch.uint16).numpy().view(ml_dtypes.bfloat16)
