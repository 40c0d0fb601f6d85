"""What quantizing costs trained models in perplexity, and what quantizing while loading saves in peak memory."""

import argparse
import copy
import json
import math
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kernel_core as kc
from kernel_core.hf_quantizer import Config

from .harness import describe_machine, machine, table
from .memory import in_new_process, resident

MODELS = ("openai-community/gpt2", "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
LENGTH = 512
TOPICS = ("objects", "execmodel", "types", "exceptions")
LOADS = ("float32", "float32, then kernelize to int4", "Config(bits=8)", "Config(bits=4)")


def real_text(model: str, count: int) -> torch.Tensor:
    """Prose that every Python has: the language reference's help topics (Python Software Foundation)."""
    text = "\n".join(" ".join(topics[name].split()) for name in TOPICS)
    return torch.tensor(AutoTokenizer.from_pretrained(model)(text, verbose=False)["input_ids"][:count])


def perplexity(model: Any, passages: torch.Tensor) -> float:
    return math.exp(sum(float(model(each, labels=each).loss) for each in passages.split(1)) / len(passages))


def accuracy(name: str, count: int) -> Iterator[dict[str, Any]]:
    stock: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    passages = real_text(name, count * LENGTH).view(count, LENGTH)
    for width in (None, "int8", "int4"):
        model = kc.kernelize(copy.deepcopy(stock), quantize=width) if width else stock
        size = model.get_memory_footprint() / 1e6
        yield dict(model=name, width=width or "float32", perplexity=perplexity(model, passages), megabytes=size)


def _peak_of(name: str, load: str) -> tuple[float, float]:
    before = resident("VmRSS") / 1e6
    config = Config(bits=int(load[-2])) if load.startswith("Config") else None
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, quantization_config=config)
    if "kernelize" in load:
        kc.kernelize(model, quantize="int4")
    model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=1)
    return before, resident("VmHWM") / 1e6


def peak(name: str, load: str) -> dict[str, Any]:
    """In a new process, from the imports to the first token. It counts the pages of the mapped file."""
    before, most = in_new_process(_peak_of, name, load)
    return dict(model=name, load=load, imports=before, peak=most)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantizing", description=__doc__)
    parser.add_argument("--model", nargs="+", choices=MODELS, default=MODELS, help="the last one's memory is measured")
    parser.add_argument("--passages", type=int, choices=range(1, 17), default=16, help=f"of {LENGTH} tokens")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    with torch.no_grad():
        rows = [row for name in args.model for row in accuracy(name, args.passages)]
    peaks = [peak(args.model[-1], load) for load in LOADS]
    if args.json:
        print(json.dumps({"machine": machine(), "accuracy": rows, "megabytes": peaks}, indent=2))
        return
    floats = {row["model"]: row["perplexity"] for row in rows if row["width"] == "float32"}
    cells = [
        [
            row["model"],
            row["width"],
            f"{row['perplexity']:.2f}",
            f"{row['perplexity'] / floats[row['model']] - 1:+.2%}",
            f"{row['megabytes']:.0f}",
        ]
        for row in rows
    ]
    print(f"{describe_machine()}\n\n{table(['model', 'width', 'perplexity', 'change', 'weights, MB'], cells)}\n")
    cells = [[each["load"], f"{each['imports']:.0f}", f"{each['peak']:.0f}"] for each in peaks]
    print(table([args.model[-1], "after the imports, MB", "peak, MB"], cells))


if __name__ == "__main__":
    main()
