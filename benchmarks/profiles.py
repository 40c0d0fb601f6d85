"""What a profile costs a call, and a tuned kernelized model beside the untuned one."""

import argparse
import gc
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import kernel_core as kc

from .harness import Contestant, describe_machine, machine, race, table

Figures = dict[str, dict[str, float]]  # by figure, then by "without" and "with" the profile
_CALLS = 5000  # more signatures than the dispatcher's cache holds


def _both(run: Callable[[], object], verify: Callable[[object], None], path: Path, rounds: int) -> dict[str, float]:
    """Both run in a scope, so that the profile is the only difference."""
    scopes = {"without": kc.use(profile=False), "with": kc.use(profile=path)}
    return race({name: Contestant(scope(run), verify) for name, scope in scopes.items()}, rounds)


def calls(folder: Path, rounds: int) -> Figures:
    """Microseconds for a whole call with tiny tensors. The profile pins the kernel that runs anyway."""
    x, weight, q, memory = torch.randn(1, 64), torch.randn(64), torch.randn(1, 1, 1, 8), torch.ones(_CALLS + 16)
    caches = [memory.as_strided((1, 1, 2, 8), (0, 0, 8 + step, 1)) for step in range(_CALLS)]

    def cached() -> object:
        for _ in range(_CALLS):
            result = kc.ops.rms_norm(x, weight)
        return result

    def missing() -> object:
        for cache in caches:
            result = kc.ops.attention(q, cache, cache)
        return result

    path = folder / "calls.json"
    with kc.trace() as trace:
        kc.ops.rms_norm(x, weight), kc.ops.attention(q, caches[0], caches[0])
    trace.save(path)
    with kc.use(profile=path):
        assert kc.explain("rms_norm", x, weight).profile
        assert kc.explain("attention", q, caches[-1], caches[-1]).profile

    gc.disable()  # or a full collection falls to the same contestant in every round
    normed = torch.nn.functional.rms_norm(x, (64,), weight, 1e-6)
    seconds = {
        "cached rms_norm, us": _both(cached, lambda got: torch.testing.assert_close(got, normed), path, 4 * rounds),
        "attention on a cache miss, us": _both(
            missing, lambda got: torch.testing.assert_close(got, torch.ones_like(q)), path, rounds
        ),
    }
    gc.enable()
    return {figure: {name: each / _CALLS * 1e6 for name, each in pair.items()} for figure, pair in seconds.items()}


def model(folder: Path, rounds: int, name: str, quantize: Any, budget: float) -> tuple[Figures, str]:
    """Milliseconds to read a prompt, and to generate from a short one; and what tuning found."""
    from transformers import AutoModelForCausalLM

    loaded: Any = kc.kernelize(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), quantize=quantize)
    tokens = torch.randint(loaded.config.vocab_size, (1, 64), generator=torch.Generator().manual_seed(0))

    @torch.inference_mode()
    def prefill() -> torch.Tensor:
        logits: torch.Tensor = loaded(tokens, logits_to_keep=1).logits
        return logits.log_softmax(-1)

    @torch.inference_mode()
    def decode() -> torch.Tensor:
        """Given tokens, so that both contestants do the same work."""
        output = loaded(tokens[:, :4], logits_to_keep=1)
        for index in range(4, 16):
            output = loaded(tokens[:, index : index + 1], cache=output.past_key_values)
        logits: torch.Tensor = output.logits
        return logits.log_softmax(-1)

    def close_to(expected: torch.Tensor) -> Callable[[Any], None]:
        def verify(got: torch.Tensor) -> None:
            divergence = float((expected.exp() * (expected - got)).sum())
            # Kernels may differ in whether they round a quantized layer's input.
            assert divergence < (0.05 if quantize else 1e-4), f"KL divergence {divergence} from the untuned model"

        return verify

    path, start = folder / "model.json", time.perf_counter()
    tuning = kc.tune(lambda: (prefill(), decode()), path, budget=budget, progress=False)
    found = f"{tuning}\ntuning took {time.perf_counter() - start:.1f} s; the file has {path.stat().st_size} bytes"
    runs = {"prefill of 64 tokens, ms": prefill, "prefill of 4 and 12 decoding steps, ms": decode}
    seconds = {figure: _both(run, close_to(run()), path, rounds) for figure, run in runs.items()}
    return {figure: {name: each * 1e3 for name, each in pair.items()} for figure, pair in seconds.items()}, found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.profiles", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=["calls", "model"], default=["calls", "model"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    parser.add_argument("--quantize", choices=["int8", "int4"])
    parser.add_argument("--budget", type=float, default=60, help="seconds for tuning (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=9, help="default: %(default)s")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error(f"--rounds is {args.rounds}; expected 1 or more")

    figures: Figures = {}
    found = ""
    with tempfile.TemporaryDirectory() as folder:
        if "calls" in args.only:
            figures |= calls(Path(folder), args.rounds)
        if "model" in args.only:
            more, found = model(Path(folder), args.rounds, args.model, args.quantize, args.budget)
            figures |= more
    if args.json:
        print(json.dumps({"machine": machine(), "results": figures, "tuning": found}, indent=2))
    else:
        rows = [
            [name, f"{pair['without']:.2f}", f"{pair['with']:.2f}", f"{pair['with'] / pair['without']:.2f}"]
            for name, pair in figures.items()
        ]
        header = ["figure", "without a profile", "with it", "ratio"]
        print("\n\n".join(filter(None, [describe_machine(), found, table(header, rows)])))


if __name__ == "__main__":
    main()
