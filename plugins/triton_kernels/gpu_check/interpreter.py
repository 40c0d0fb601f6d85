# mypy: disable-error-code="import-untyped"
"""Triton's interpreter, made to behave more like a GPU. The patches last, so it needs a process of its own."""

import inspect
import os
import sys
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
        if other is None and not mask.data.all():
            raise ValueError("a masked load without `other` leaves undefined values")
        return load(self, pointers, mask, other, *rest)

    builder.cast_impl, builder.binary_op = cast_impl, binary_op
    builder.create_dot, builder.create_masked_load = create_dot, create_masked_load
    builder.create_maxnumf = lambda self, left, right: binary(self, left, right, np.fmax)  # drops NaN, as a GPU does
    interpreter.ReduceOps.min_max = lambda self, values, **_: self.to_tensor(
        np.fmax.reduce(values.handle.data, axis=self.axis, keepdims=self.keep_dims), values.dtype
    )


def _replace_the_launch(interpreter: Any) -> None:
    """Triton's own copies every storage, and patches the language again at each call of a helper."""
    import triton.language as tl

    builder, backwards = interpreter.interpreter_builder, [False]
    for function in (tl.standard.cdiv.fn, lambda: None):
        function.__globals__.setdefault("tl", tl)
        interpreter._patch_lang(function)
    # As in the compiler, a constant times a tensor is a tensor.
    times = tl.constexpr.__mul__
    tl.constexpr.__mul__ = lambda self, other: other * self.value if type(other) is tl.tensor else times(self, other)
    signatures: dict[Any, list[tuple[str, bool]]] = {}

    def run(self: Any, *args: Any, grid: tuple[int], warmup: bool, debug: bool = False, **options: Any) -> None:
        if self not in signatures:
            parameters = inspect.signature(self.fn).parameters.values()
            signatures[self] = [(each.name, each.annotation is tl.constexpr) for each in parameters]
        exempt = self.kwargs.get("do_not_specialize") or ()
        values = []
        for index, (name, constant) in enumerate(signatures[self]):
            value = args[index] if index < len(args) else options[name]
            values.append(value if constant else argument(value, name not in exempt))
        builder.options = interpreter.InterpreterOptions(debug=debug, sanitize_overflow=False)
        builder.set_grid_dim(grid[0], 1, 1)
        # A GPU runs programs in any order. Conformance repeats each call, so a result that depends on it fails.
        backwards[0] = not backwards[0]
        for program in range(grid[0])[:: -1 if backwards[0] else 1]:
            builder.set_grid_idx(program, 0, 0)
            self.rewrite()(*values)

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

    interpreter.InterpretedFunction.run = run
    interpreter.InterpretedFunction.__call__ = lambda self, *args, **kwargs: self.rewrite()(*args, **kwargs)
