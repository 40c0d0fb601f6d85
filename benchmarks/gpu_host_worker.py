"""One checkout's side of `gpu_host`. It lists its cases, and then answers each name on stdin with seconds per call.

It runs as a script with that checkout on its path, and so imports nothing else from `benchmarks`.
"""

import argparse
import gc
import json
import runpy
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from gpu_check import cards
from transformers import AutoConfig, AutoModelForCausalLM

import kernel_core as kc

Turn = Callable[[], float]

_CALLS, _PROMPT, _STEPS = 1000, 8, 16
# So narrow that what torch's ops compute on the CPU is little beside the cost of calling them.
_SIZES = dict(vocab_size=256, hidden_size=32, num_attention_heads=4, pad_token_id=0, bos_token_id=1, eos_token_id=2)
_GATED = dict(num_key_value_heads=2, head_dim=8, intermediate_size=64)
_FAMILIES: dict[str, dict[str, Any]] = {"llama": _GATED, "gemma": _GATED, "gpt2": {}}


def _ops(backend: str) -> Iterator[tuple[str, Turn]]:
    """A decoding step's calls at Llama-2-7B's sizes. No kernel runs, so the sizes cost nothing."""

    def t(*shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.bfloat16)

    def codes(outputs: int) -> kc.QuantizedWeight:
        stored = torch.empty(outputs // 16, 512, 16, 4, dtype=torch.uint8), t(outputs // 16, 128, 16)
        return kc.QuantizedWeight(*stored, (outputs, 4096), 4, 32)

    x, gain, inner, q, table = t(1, 1, 4096), t(4096), t(1, 1, 11_008), t(1, 32, 1, 128), t(1, 64)
    calls = {
        "rms_norm": ("triton", x, gain),
        "add_rms_norm": ("triton", x, x, gain),
        "layer_norm": ("triton", x, gain, gain),
        "softmax": ("triton", t(1, 32_000)),
        "gated_activation": ("triton", inner, inner),
        "rope": ("triton", q, table, table),
        "cross_entropy": ("triton", t(1, 32_000), torch.zeros(1, dtype=torch.int64)),
        "quantized_matmul": ("triton", x[0], torch.empty(4096, 4096, dtype=torch.int8).T),
        "quantized_linear, 11,008 outputs": ("decode", x, codes(11_008)),
        "quantized_linear, 4,096 outputs": ("decode", x, codes(4096)),
        "attention, 256 keys": ("decode", q, *[t(1, 32, 256, 128)] * 2),
        "attention, 2,048 keys": ("decode", q, *[t(1, 32, 2048, 128)] * 2),
    }
    for label, (kernel, *args) in calls.items():
        yield label, partial(_calls, getattr(kc.ops, label.partition(",")[0]), args, f"{backend}/{kernel}")


def _calls(op: Callable[..., Any], args: list[Any], kernel: str) -> float:
    with kc.use(prefer=kernel):
        with kc.trace() as trace:
            op(*args)
        assert [f"{each.backend}/{each.name}" for each in trace.records] == [kernel], trace
        start = time.perf_counter()
        for _ in range(_CALLS):
            op(*args)
        return (time.perf_counter() - start) / _CALLS


def _layers(backend: str, count: int) -> Iterator[tuple[str, Turn]]:
    # What a run on a card, or tuning, may put ahead of the vendor's library.
    dense = [f"{backend}/dense_sdpa", f"{backend}/dense"]
    for family, sizes in _FAMILIES.items():
        for form in ("stock", "16 bits", "16 bits, dense kernels", "int4"):
            config = AutoConfig.for_model(family, **_SIZES | sizes, num_hidden_layers=count)
            model: Any = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()  # type: ignore[no-untyped-call]
            if form != "stock":
                kc.kernelize(model, quantize="int4" if form == "int4" else None)
            yield f"{family}, {form}", partial(_decoding, model.base_model, dense if "dense" in form else [])


def _forget_plans() -> None:
    """So that each step of a turn has a new length, and pays for its plan, as in a process's first generation."""
    from kernel_core_triton._guard import Guard

    from kernel_core import _cache

    _cache.tables.plans.clear()
    for guard in (each for each in gc.get_objects() if type(each) is Guard):
        guard.forget_plans()


def _decoding(decoder: Any, preferred: list[str]) -> float:
    """The layers alone, on the arguments that the model gave them. The cache grows."""
    _forget_plans()
    layers, calls, tokens = decoder.h if hasattr(decoder, "h") else decoder.layers, [], torch.ones(1, _PROMPT).long()
    with kc.use(prefer=preferred):
        cache = decoder(tokens, use_cache=True).cache
        hooks = [each.register_forward_pre_hook(lambda *call: calls.append(call), with_kwargs=True) for each in layers]
        decoder(tokens[:, :1], cache=cache)
        for hook in hooks:
            hook.remove()
        start = time.perf_counter()
        for _ in range(_STEPS):
            for layer, args, kwargs in calls:
                layer(*args, **kwargs)
        seconds = time.perf_counter() - start
    assert cache.get_seq_length() == _PROMPT + 1 + _STEPS
    return seconds / (_STEPS * len(layers))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, required=True)
    layers = parser.parse_args().layers
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # results are never written, so torch's ops meet any bits
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        stub = runpy.run_path(str(Path(__file__).parents[1] / "plugins/triton_kernels/gpu_check/stub.py"))
        stub["start"](Path(folder))
        backend = cards.register_on_the_cpu("sm_90")
        kc.configure(only=[backend, "cpu_ref"], strict=True)
        turns = dict([*_ops(backend), *(_layers(backend, layers) if layers else ())])
        print(json.dumps(list(turns)), flush=True)
        for line in sys.stdin:
            print(turns[line.strip()](), flush=True)


if __name__ == "__main__":
    main()
