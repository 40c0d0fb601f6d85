"""Time onednn's kernels, inside and outside their limits, beside cpu_simd and eager torch."""

import argparse
import itertools
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from kernel_core_onednn import KERNELS
from torch import Tensor

import kernel_core as kc
from kernel_core.testing import assert_matches

from .harness import Contestant, copies_beyond_cache, describe_machine, machine, race, table

WEIGHTS = {  # (outputs, inputs)
    "SmolLM2-135M up": (1536, 576),
    "BERT-base up": (3072, 768),
    "Llama-3.2-3B query": (3072, 3072),
    "Llama-3.2-1B down": (2048, 8192),
    "SmolLM2-135M head": (49_152, 576),
}
# Each side of each limit.
ROWS = {"float32": (1, 16, 17, 20, 32, 128), "bfloat16": (1, 16, 17, 64, 256, 512), "int8": (1, 32, 128, 512)}
_CHECKED = slice(None, None, 61)  # of the outputs: all of them in float64 would take longer than the timing
_UNLIMITED = "onednn_unlimited"


class Result(NamedTuple):
    dtype: str
    weight: str
    rows: int
    microseconds: dict[str, float]
    picked: str


def _unlimited() -> object:
    """The same kernels without the hook that limits them, ranked last."""
    return SimpleNamespace(
        provides_backend=kc.hookimpl(lambda: kc.Backend(_UNLIMITED, "cpu", priority=-1)),
        kernel_for_op=kc.hookimpl(lambda op: KERNELS),
    )


def _op(dtype: torch.dtype) -> Any:
    return kc.ops.quantized_matmul if dtype == torch.int8 else kc.ops.linear


def _random(rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    if dtype == torch.int8:
        return torch.randint(-128, 128, (rows, columns), dtype=dtype)
    return torch.randn(rows, columns, dtype=dtype)


def _eager(x: Tensor, weight: Tensor) -> Tensor:
    return torch._int_mm(x, weight).float() if x.dtype == torch.int8 else torch.nn.functional.linear(x, weight)


def _verify(x: Tensor, weight: Tensor, result: Any) -> None:
    part = weight[:, _CHECKED] if x.dtype == torch.int8 else weight[_CHECKED]
    assert_matches(_op(x.dtype), result[:, _CHECKED].contiguous(), x, part)


def _on_the_next(fn: Callable[..., Tensor], x: Tensor, weights: Iterator[Any]) -> Tensor:
    return fn(x, next(weights))


def measure(dtype_name: str, name: str, row_counts: Sequence[int], rounds: int) -> Iterator[Result]:
    """Each call meets a weight that has left the cache, as in a model."""
    dtype, (outputs, inputs) = getattr(torch, dtype_name), WEIGHTS[name]
    op, weight = _op(dtype), _random(outputs, inputs, dtype)
    weight = weight.T if dtype == torch.int8 else weight  # cpu_simd's best layout
    plain = [weight.clone() for _ in range(copies_beyond_cache(weight.nbytes))]
    frozen = [kc.freeze(each) for each in plain]
    for each in frozen:  # packing is not timed
        op(_random(1, inputs, dtype), each, backend=_UNLIMITED)
    unpacked = itertools.cycle(plain)  # one for both, or each would warm the cache for the other
    ways: dict[str, tuple[Callable[..., Tensor], Iterator[Any]]] = {
        "onednn": (partial(op, backend=_UNLIMITED), itertools.cycle(frozen)),
        "cpu_simd": (partial(op, backend="cpu_simd"), unpacked),
        "torch": (_eager, unpacked),
    }
    for rows in row_counts:
        x = _random(rows, inputs, dtype)
        verify = partial(_verify, x, weight)
        contestants = {way: Contestant(partial(_on_the_next, fn, x, on), verify) for way, (fn, on) in ways.items()}
        times = {way: seconds * 1e6 for way, seconds in race(contestants, rounds).items()}
        picked = kc.explain(op, x, frozen[0]).chosen
        assert picked is not None
        yield Result(dtype_name, name, rows, times, picked.id)


def _why_not_here(dtype: torch.dtype) -> str | None:
    x = _random(8, 8, dtype)
    try:
        _op(dtype)(x, kc.freeze(x), backend=_UNLIMITED)
    except kc.NoKernelError as error:
        return str(error)
    return None


def as_text(results: Sequence[Result]) -> str:
    def row(result: Result) -> list[str]:
        times, shape = result.microseconds, "{} x {}".format(*WEIGHTS[result.weight])
        figures = [*(f"{each:,.0f}" for each in times.values()), f"{times['cpu_simd'] / times['onednn']:.2f}"]
        return [result.dtype, f"{result.weight}, {shape}", str(result.rows), *figures, result.picked]

    header = ["dtype", "weight", "rows", "onednn", "cpu_simd", "torch", "cpu_simd / onednn", "the dispatcher picks"]
    return f"Median microseconds on {describe_machine()}\n\n{table(header, [row(each) for each in results])}"


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.onednn", description=__doc__)
    parser.add_argument("--dtype", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--weight", nargs="+", choices=WEIGHTS, default=list(WEIGHTS), metavar="NAME")
    parser.add_argument("--rows", nargs="+", type=int, help="row counts (default: those around each limit)")
    parser.add_argument("--rounds", type=int, default=9, help="turns for each contestant (default: %(default)s)")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args(arguments)
    if min(args.rounds, *args.rows or [1]) < 1:
        parser.error("--rounds and --rows must be 1 or more")
    results: list[Result] = []
    kc.register(plugin := _unlimited())
    try:
        for dtype in args.dtype:
            if reason := _why_not_here(getattr(torch, dtype)):
                print(f"{dtype} is left out: {reason}\n", file=sys.stderr)
                continue
            for name in args.weight:
                results += measure(dtype, name, args.rows or ROWS[dtype], args.rounds)
    finally:
        kc.unregister(plugin)
    as_data = {"machine": machine(), "results": [each._asdict() for each in results]}
    print(json.dumps(as_data) if args.json else as_text(results))


if __name__ == "__main__":
    main()
