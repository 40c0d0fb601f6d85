"""A kernelized, quantized model through `model.generate`, beside llama.cpp at the same bit width."""

import argparse
import copy
import json
import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import kernel_core as kc

from .generating import NEW_TOKENS, speeds, through_generate, weight_bytes
from .harness import describe_machine, machine, table
from .llama_peer import FORMATS, Peer, describe, quantize_gguf, write_gguf
from .quantizing import real_text

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KL_PASSAGES, KL_LENGTH = 4, 256


@dataclass(frozen=True)
class Scenario:
    batch: int
    prompt: int
    random_and_large: bool = False


SCENARIOS = {
    "main": Scenario(1, 256),
    "long": Scenario(1, 2048),
    "batch": Scenario(8, 256),
    "large": Scenario(1, 256, random_and_large=True),
}


@dataclass(frozen=True)
class Row:
    scenario: str
    width: str
    figure: str
    ours: float
    peer: float


def large_model() -> Any:
    """1.3 billion parameters, ten times SmolLM2-135M. Speed does not depend on their values."""
    sizes: dict[str, Any] = dict(hidden_size=2048, intermediate_size=8192, num_hidden_layers=20, vocab_size=49152)
    sizes |= dict(num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True)
    with torch.device("meta"):
        model: Any = AutoModelForCausalLM.from_config(LlamaConfig(**sizes), dtype=torch.float32)  # type: ignore[no-untyped-call]
    model.to_empty(device="cpu").requires_grad_(False).tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    values = torch.randn(1024 * 1024) * 0.02
    for parameter in model.parameters():
        parameter.view(-1, len(values)).copy_(values) if parameter.ndim == 2 else parameter.fill_(1)
    return model.eval()


def divergence(logits: Callable[[torch.Tensor], torch.Tensor], passages: torch.Tensor, truth: torch.Tensor) -> float:
    """The mean KL divergence of the next token's distribution from float32's, in nats."""
    pairs = zip(passages, truth, strict=True)
    return statistics.mean(
        float((true.exp() * (true - logits(each).log_softmax(-1))).sum(-1).mean()) for each, true in pairs
    )


def measure(model: Any, names: list[str], widths: list[str], rounds: int, folder: Path) -> Iterator[Row]:
    model.generation_config.eos_token_id = None  # both sides make every token that they are asked for
    text = real_text(MODEL, 4096)
    passages = text[: KL_PASSAGES * KL_LENGTH].view(KL_PASSAGES, KL_LENGTH)
    truth = model(passages).logits.log_softmax(-1) if "main" in names else None
    write_gguf(model, folder / "model.gguf")
    for width in widths:
        ours: Any = kc.kernelize(copy.deepcopy(model), quantize=width)  # type: ignore[arg-type]
        path = quantize_gguf(folder / "model.gguf", width)
        for name in names:
            scenario = SCENARIOS[name]
            prompts = text[: scenario.batch * scenario.prompt].view(scenario.batch, -1)
            with closing(Peer(path, scenario.batch, scenario.prompt + NEW_TOKENS)) as peer:
                if name == "main" and truth is not None:
                    mine = divergence(lambda tokens, ours=ours: ours(tokens[None]).logits[0], passages, truth)  # type: ignore[misc]
                    yield Row(name, width, "KL from float32", mine, divergence(peer.logits, passages, truth))
                if name in ("main", "large"):
                    yield Row(name, width, "weights, MB", weight_bytes(ours) / 1e6, path.stat().st_size / 1e6)
                found = speeds({"ours": through_generate(ours), "peer": peer.timed}, prompts, rounds)
            for index, figure in enumerate(("prefill, tokens/s", "decoding, tokens/s")):
                yield Row(name, width, figure, found["ours"][index], found["peer"][index])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("--scenario", nargs="+", choices=list(SCENARIOS), default=list(SCENARIOS))
    parser.add_argument("--width", nargs="+", choices=list(FORMATS), default=list(FORMATS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error(f"--rounds is {args.rounds}; expected 1 or more")

    rows: list[Row] = []
    for large in (False, True):
        if names := [name for name in args.scenario if SCENARIOS[name].random_and_large == large]:
            model = large_model() if large else AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
            with tempfile.TemporaryDirectory() as folder, torch.no_grad():
                rows += measure(model, names, args.width, args.rounds, Path(folder))
    if args.json:
        print(json.dumps({"machine": machine(), "peer": describe(), "results": [*map(asdict, rows)]}, indent=2))
        return
    cells = [[r.scenario, r.width, r.figure, f"{r.ours:.4g}", f"{r.peer:.4g}", f"{r.ours / r.peer:.2f}"] for r in rows]
    header = ["scenario", "width", "figure", "kernel-core", "llama.cpp", "ratio"]
    print(f"{describe_machine()}\n{describe()}\n\n{table(header, cells)}")


if __name__ == "__main__":
    main()
