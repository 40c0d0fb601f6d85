"""A training step of a small Llama: stock and kernelized, eager and under `torch.compile`."""

import argparse
import copy
import json
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

import kernel_core as kc

from .harness import Contestant, describe_machine, machine, race, table

SMOLLM2 = dict(hidden_size=576, intermediate_size=1536, num_attention_heads=9, num_key_value_heads=3)


def step(model: torch.nn.Module, forward: Callable[..., Any], ids: torch.Tensor) -> list[torch.Tensor]:
    loss = forward(ids).logits.square().mean()
    return list(torch.autograd.grad(loss, list(model.parameters())))


def measure(layers: int, tokens: int, rounds: int, backend: str = "inductor") -> dict[str, float]:
    torch.manual_seed(0)
    settings: dict[str, Any] = dict(SMOLLM2, num_hidden_layers=layers, vocab_size=1000, use_cache=False)
    stock = transformers.LlamaForCausalLM(transformers.LlamaConfig(**settings))
    ours, ids = kc.kernelize(copy.deepcopy(stock)), torch.randint(1000, (2, tokens // 2))
    compiled = partial(torch.compile, fullgraph=True, backend=backend)
    runs = {
        "stock": partial(step, stock, stock, ids),
        "kernelized": partial(step, ours, ours, ids),
        "stock, compiled": partial(step, stock, compiled(stock), ids),
        "kernelized, compiled": partial(step, ours, compiled(ours), ids),
    }
    verify = partial(torch.testing.assert_close, expected=runs["stock"]())
    return race({name: Contestant(run, verify) for name, run in runs.items()}, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    seconds = measure(options.layers, options.tokens, options.rounds)
    if options.json:
        print(json.dumps({"machine": machine(), "seconds": seconds}, indent=2))
    else:
        print(describe_machine(), end="\n\n")
        print(table(["model", "ms"], [[name, f"{each * 1e3:.0f}"] for name, each in seconds.items()]))


if __name__ == "__main__":
    main()
