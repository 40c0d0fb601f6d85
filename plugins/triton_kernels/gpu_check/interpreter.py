# mypy: disable-error-code="import-untyped"
"""Triton's interpreter, made to behave more like a GPU. The patches last, so it needs a process of its own."""

import inspect
import os
import sys
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from . import replay


def start(*, bfloat16_arithmetic: bool = False) -> None:
    """Our kernels widen bfloat16 before they compute, and it is an error not to. Other libraries' need not."""
    if "triton" in sys.modules and os.environ.get("TRITON_INTERPRET") != "1":
        raise RuntimeError("Triton is imported already, and can no longer be told to interpret")
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime import interpreter

    if not hasattr(interpreter, "like_a_gpu"):
        interpreter.like_a_gpu = True
        np.seterr(all="ignore")
        replay.install(interpreter)
        _mend_arithmetic(interpreter, bfloat16_arithmetic)
        _replace_the_launch(interpreter)
        torch.library.impl("aten::mm.dtype_out", "CPU", _wide_product)


def _wide_product(
    left: torch.Tensor, right: torch.Tensor, out_dtype: torch.dtype, *, out: torch.Tensor
) -> torch.Tensor:
    """Torch has this one only for GPUs."""
    assert (left.dtype, out.dtype, out.shape) == (right.dtype, out_dtype, (len(left), right.shape[1]))
    assert not (left.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation)
    return out.copy_(left.to(out_dtype) @ right.to(out_dtype))


def _mend_arithmetic(interpreter: Any, bfloat16_arithmetic: bool) -> None:
    import triton.language as tl

    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    cast, binary, load = builder.cast_impl, builder.binary_op, builder.create_masked_load

    def widened(value: Any) -> Any:
        """The interpreter keeps bfloat16 as integers, and would compute with those."""
        return (value.data.astype(np.uint32) << 16).view(np.float32) if value.dtype == tl.bfloat16 else value.data

    def cast_impl(self: Any, value: Any, to: Any) -> Any:
        if to.scalar == tl.bfloat16:
            wide = torch.from_numpy(np.array(widened(value), np.float32))
            return handle(wide.bfloat16().view(torch.uint16).numpy(), tl.bfloat16)
        return cast(self, handle(widened(value), tl.float32) if value.dtype == tl.bfloat16 else value, to)

    def binary_op(self: Any, left: Any, right: Any, op: Any) -> Any:
        if left.dtype == tl.bfloat16:
            if not bfloat16_arithmetic:
                raise TypeError("arithmetic in bfloat16; kernels must widen to float32 first")
            return cast_impl(self, handle(op(widened(left), widened(right)), tl.float32), tl.bfloat16)
        result = binary(self, left, right, op)
        may_overflow = result.data.dtype == np.int32 and op in (np.add, np.subtract, np.multiply)
        if may_overflow and (op(left.data, right.data, dtype=np.int64) != result.data).any():
            raise OverflowError(f"a 32-bit {op.__name__} overflowed")
        return result

    def create_dot(self: Any, a: Any, b: Any, sums: Any, precision: Any, imprecise: Any) -> Any:
        left, right = widened(a), widened(b)
        if a.dtype == tl.float32 and "IEEE" not in str(precision):  # tf32 keeps ten bits
            left, right = ((np.array(each).view(np.int32) & -(1 << 13)).view(np.float32) for each in (left, right))
        wide = np.float64 if a.dtype.is_int() else np.float32  # exact for int8, and NumPy's fast route
        return handle((left.astype(wide) @ right.astype(wide)).astype(sums.data.dtype) + sums.data, sums.dtype.scalar)

    def create_masked_load(self: Any, pointers: Any, mask: Any, other: Any, *rest: Any) -> Any:
        # The interpreter takes an `other` of one zero for none.
        if other is None and mask.data.size > 1 and not mask.data.all():
            raise ValueError("a masked load without `other` leaves undefined values")
        return load(self, pointers, mask, other, *rest)

    builder.cast_impl, builder.binary_op = cast_impl, binary_op
    builder.create_dot, builder.create_masked_load = create_dot, create_masked_load
    builder.create_maxnumf = lambda self, left, right: binary(self, left, right, np.fmax)  # drops NaN, as a GPU does

    def min_max(self: Any, values: Any, val_reduce_op: Any, **_: Any) -> Any:
        extreme = np.fmax if "max" in val_reduce_op.__name__ else np.fmin
        return self.to_tensor(extreme.reduce(values.handle.data, axis=self.axis, keepdims=self.keep_dims), values.dtype)

    interpreter.ReduceOps.min_max = min_max


def _replace_the_launch(interpreter: Any) -> None:
    """Triton's own copies every storage, and patches the language again at each call of a helper."""
    import triton.language as tl
    from triton.backends.compiler import BaseBackend
    from triton.runtime import driver
    from triton.runtime.jit import KernelParam
    from triton.runtime.jit import native_specialize_impl as specialize

    builder, backwards = interpreter.interpreter_builder, [False]
    for function in (tl.standard.cdiv.fn, lambda: None):
        function.__globals__.setdefault("tl", tl)
        interpreter._patch_lang(function)
    # As in the compiler, arithmetic of a constant and a tensor gives a tensor.
    for name in ("add", "sub", "mul", "floordiv"):
        own, reflected = getattr(tl.constexpr, f"__{name}__"), f"__r{name}__"

        def mixed(self: Any, other: Any, own: Any = own, reflected: str = reflected) -> Any:
            return getattr(other, reflected)(self.value) if type(other) is tl.tensor else own(self, other)

        setattr(tl.constexpr, f"__{name}__", mixed)

    @cache
    def parameters(kernel: Any) -> list[KernelParam]:
        exempt, declared = kernel.kwargs.get("do_not_specialize") or (), inspect.signature(kernel.fn).parameters
        return [KernelParam(index, each, name in exempt, False) for index, (name, each) in enumerate(declared.items())]

    def run(self: Any, *args: Any, grid: tuple[int], warmup: bool, debug: bool = False, **options: Any) -> Any:
        args += tuple(options.pop(each.name) for each in self.params[len(args) :])
        if not warmup:
            return execute(self, grid[0], args, debug)
        dtypes = tuple(getattr(each, "dtype", None) for each in args)
        return binary(self, specialized(self, args), dtypes, debug, *options.items())

    def specialized(kernel: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """By the compiler's own rules."""
        return tuple(
            value if each.is_constexpr else specialize(BaseBackend, value, False, not each.do_not_specialize, True)
            for each, value in zip(kernel.params, args, strict=True)
        )

    @cache
    def binary(kernel: Any, assumed: tuple[Any, ...], dtypes: tuple[Any, ...], debug: bool, *options: Any) -> Any:
        """Like a compiled kernel, it takes addresses. It refuses what a real one would get wrong."""

        def start(programs: int, *given: Any) -> None:
            pairs = zip(given[8:], dtypes, strict=True)
            args = tuple(each if dtype is None else _Pointer(each, dtype) for each, dtype in pairs)
            found = specialized(kernel, args)
            if found != assumed and str(found) != str(assumed).replace("i64", "i32"):  # wide integers hold narrow ones
                raise TypeError(f"a binary that assumes {assumed} was given {found}")
            execute(kernel, programs, args, debug)

        return type("Binary", (), dict(run=staticmethod(start), function=0, packed_metadata=(), name=kernel.__name__))()

    def execute(kernel: Any, programs: int, args: tuple[Any, ...], debug: bool) -> None:
        values = [
            value if each.is_constexpr else argument(value, not each.do_not_specialize)
            for each, value in zip(kernel.params, args, strict=True)
        ]
        builder.options = interpreter.InterpreterOptions(debug=debug, sanitize_overflow=False)
        builder.set_grid_dim(programs, 1, 1)
        # A GPU runs programs in any order. Conformance repeats each call, so a result that depends on it fails.
        backwards[0] = not backwards[0]
        for program in range(programs)[:: -1 if backwards[0] else 1]:
            builder.set_grid_idx(program, 0, 0)
            kernel.rewrite()(*values)

    def argument(value: Any, specialized: bool) -> Any:
        if isinstance(value, tuple):
            return tuple(argument(each, True) for each in value)
        if isinstance(value, float):
            return tl.tensor(builder.get_fp32(value), tl.float32)
        if isinstance(value, int) and not -(2**31) <= value < 2**31:
            return tl.tensor(builder.get_int64(value), tl.int64)
        if isinstance(value, int) and value == 1 and specialized:
            return tl.constexpr(1)
        return interpreter._implicit_cvt(value)

    interpreter.InterpretedFunction.params = property(parameters)
    interpreter.InterpretedFunction.run = run
    interpreter.InterpretedFunction.__call__ = lambda self, *args, **kwargs: self.rewrite()(*args, **kwargs)
    driver.set_active(SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0))


@dataclass
class _Pointer:
    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address
