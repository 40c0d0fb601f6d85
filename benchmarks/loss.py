"""`linear_cross_entropy` beside torch's linear and cross_entropy: the time and peak memory of forward plus backward."""

import argparse
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
from torch.nn import functional

import kernel_core as kc

from .harness import Contestant, describe_machine, machine, race, table
from .memory import in_new_process, peak_of

PLAIN = "torch"
HEADS = ("float32", "kc.freeze", "int8", "int4")


@dataclass(frozen=True)
class Size:
    tokens: int
    classes: int
    width: int
    trainable: bool  # the head


def stepper(size: Size, name: str) -> Callable[[], list[torch.Tensor]]:
    """Gives the loss and the gradients. The weight's values fit int4, so that every contestant has one result."""
    torch.manual_seed(0)
    x, target = torch.randn(size.tokens, size.width, requires_grad=True), torch.randint(size.classes, (size.tokens,))
    codes = kc.quantize(torch.randn(size.classes, size.width) * 2 * size.width**-0.5, bits=4)
    weight = codes.dequantize().requires_grad_(size.trainable)
    heads: dict[str, Callable[[], Any]] = {
        "kc.freeze": lambda: kc.freeze(weight),
        "int8": lambda: kc.quantize(weight, bits=8),
        "int4": lambda: codes,
    }
    head = heads.get(name, lambda: weight)()

    def step() -> list[torch.Tensor]:
        if name == PLAIN:
            loss = functional.cross_entropy(functional.linear(x, head), target)
        else:
            loss = kc.ops.linear_cross_entropy(x, head, target)
        return [loss.detach(), *torch.autograd.grad(loss, [x, head] if size.trainable else [x])]

    return step


def peak(size: Size, name: str) -> int:
    stepper(Size(64, 64, 64, size.trainable), name)()  # loads the code, and starts the threads
    return peak_of(stepper(size, name))


def _near(expected: list[torch.Tensor], tolerance: float, results: Any) -> None:
    for result, wanted in zip(results, expected, strict=True):
        torch.testing.assert_close(result, wanted, rtol=0, atol=tolerance * float(wanted.abs().max()))


def measure(size: Size, heads: Sequence[str], rounds: int) -> list[dict[str, Any]]:
    steps = {name: stepper(size, name) for name in (PLAIN, *heads)}
    near = partial(_near, steps[PLAIN]())
    # Only int8 rounds the weight again.
    seconds = race(
        {name: Contestant(step, partial(near, 2e-2 if name == "int8" else 1e-4)) for name, step in steps.items()},
        rounds,
    )
    peaks = {name: in_new_process(peak, size, name) for name in steps}
    return [
        dict(
            head=name,
            seconds=seconds[name],
            speedup=seconds[PLAIN] / seconds[name],
            megabytes=peaks[name] / 1e6,
            of_torch=peaks[name] / peaks[PLAIN],
        )
        for name in steps
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.loss", description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--classes", type=int, default=128_000)
    parser.add_argument("--width", type=int, default=576)
    parser.add_argument("--head", nargs="+", choices=HEADS, default=HEADS[:1])
    parser.add_argument("--trainable", action="store_true", help="the head needs a gradient too")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if args.trainable and {*args.head} != {"float32"}:
        parser.error("only a float32 head can be trained")
    size = Size(args.tokens, args.classes, args.width, args.trainable)
    rows = measure(size, args.head, args.rounds)
    if args.json:
        print(json.dumps({"machine": machine(), "size": asdict(size), "results": rows}, indent=2))
        return
    cells = [list(map(format, row.values(), ("", ".3f", ".2f", ".1f", ".1%"))) for row in rows]
    print(f"{describe_machine()}\n\n{table(['head', 'seconds', 'speedup', 'peak, MB', 'of torch'], cells)}")


if __name__ == "__main__":
    main()
