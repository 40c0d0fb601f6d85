"""Trained models in float32, before and after `kernelize`, on one input and on a padded batch."""

import argparse
import copy
import json
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import transformers

import kernel_core as kc

from .harness import describe_machine, machine, take_turns

MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "AutoModelForCausalLM",
    "distilbert/distilgpt2": "AutoModelForCausalLM",
    "sentence-transformers/all-MiniLM-L6-v2": "AutoModel",
}
TOKENS, BATCH, NEW_TOKENS = 32, 8, 8


def measure(name: str, rounds: int) -> Iterator[dict[str, Any]]:
    stock = getattr(transformers, MODELS[name]).from_pretrained(name, dtype=torch.float32)
    # The two share their weights, and so their place in memory.
    ours = kc.kernelize(copy.deepcopy(stock, {id(each): each for each in stock.parameters()}))
    for batch in (1, BATCH):
        ids = torch.randint(1000, 20000, (batch, TOKENS), generator=torch.Generator().manual_seed(0))
        real = torch.arange(TOKENS) >= 2 * torch.arange(batch)[:, None]
        inputs = dict(input_ids=ids, attention_mask=real.long())
        torch.testing.assert_close(ours(**inputs)[0][real], stock(**inputs)[0][real], rtol=1e-3, atol=1e-3)
        works = {"forward": {"before": partial(stock, **inputs), "after": partial(ours, **inputs)}}
        if stock.can_generate():
            options = dict(max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS, pad_token_id=0, **inputs)
            works["generate"] = {
                "before": partial(stock.generate, **options),
                "after": partial(ours.generate, **options),
            }
        for work, runs in works.items():
            yield dict(model=name.partition("/")[2], work=work, batch=batch, **take_turns(runs, rounds))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernelize", description=__doc__)
    parser.add_argument("--model", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error(f"--rounds is {args.rounds}; expected 1 or more")
    with torch.no_grad():
        rows = (row for name in args.model for row in measure(name, args.rounds))
        if args.json:
            print(json.dumps({"machine": machine(), "seconds": list(rows)}, indent=2))
            return
        print(describe_machine())
        for row in rows:
            times = f"{row['before'] * 1e3:7.1f} -> {row['after'] * 1e3:7.1f} ms  {row['before'] / row['after']:.2f}x"
            print(f"{row['model']:22} {row['work']:9} batch {row['batch']}  {times}", flush=True)


if __name__ == "__main__":
    main()
