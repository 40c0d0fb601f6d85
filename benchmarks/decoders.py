"""Decoders of other families beside Llama, at one size and in int8; and Llama with an adapter that is not merged."""

import argparse
import json
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import kernel_core as kc

from .generating import speeds, through_generate, weight_bytes
from .harness import describe_machine, machine, table

PROMPT = 256
# SmolLM2-135M's. An MLP without a gate is wider, and heads without groups take their share from it, so that each model
# has the same weights to read for a token.
SIZES = dict(vocab_size=49152, hidden_size=576, num_attention_heads=9, tie_word_embeddings=True, pad_token_id=0)
GROUPED = dict(num_key_value_heads=3, head_dim=64, intermediate_size=1536)
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": GROUPED,
    "gemma3_text": GROUPED | dict(sliding_window=512),
    "phi3": GROUPED,
    "gpt_neox": dict(intermediate_size=1920),
    "gpt2": dict(n_inner=1920),
    "qwen3": GROUPED,
    "olmo2": GROUPED,
    "cohere": GROUPED,
    "granite": GROUPED,
    "glm": GROUPED,
    "stablelm": GROUPED,
    "starcoder2": GROUPED | dict(intermediate_size=2304),
    "opt": dict(ffn_dim=1920, word_embed_proj_dim=576),
}
ADAPTERS: dict[str, Any] = {"llama, LoRA on q and v": ["q_proj", "v_proj"], "llama, LoRA on all": "all-linear"}


def random_model(family: str, settings: dict[str, Any], layers: int) -> Any:
    """In float32. Speed does not depend on the weights' values."""
    config = AutoConfig.for_model(family, **SIZES | settings, num_hidden_layers=layers)
    model: Any = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()  # type: ignore[no-untyped-call]
    model.generation_config.eos_token_id = None
    return model


def decoder(name: str, layers: int) -> Any:
    family = name.partition(",")[0]
    model = kc.kernelize(random_model(family, FAMILIES[family], layers), quantize="int8")
    if name in ADAPTERS:
        import peft

        model = peft.get_peft_model(
            model, peft.LoraConfig(r=16, target_modules=ADAPTERS[name], init_lora_weights=False)
        )
    return model.eval()


def options(name: str, description: str | None, models: list[str]) -> argparse.Namespace:
    """The command line of a benchmark that times these models beside Llama."""
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{name}", description=description)
    parser.add_argument("--model", nargs="+", choices=models, default=models)
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    if min(args.rounds, args.layers) < 1:
        parser.error("--rounds and --layers must be 1 or more")
    return args


def main() -> None:
    args = options("decoders", __doc__, [*FAMILIES, *ADAPTERS][1:])
    torch.manual_seed(0)
    with torch.no_grad():
        models = {name: decoder(name, args.layers) for name in ("llama", *args.model)}
        prompt = torch.randint(5, 40000, (1, PROMPT))
        found = speeds({name: through_generate(each) for name, each in models.items()}, prompt, args.rounds)
    rows = [
        dict(model=name, megabytes=weight_bytes(models[name]) / 1e6, prefill=prefill, decoding=decoding)
        for name, (prefill, decoding) in found.items()
    ]
    if args.json:
        print(json.dumps({"machine": machine(), "results": rows}, indent=2))
        return
    cells = [
        [
            name,
            f"{weight_bytes(models[name]) / 1e6:.0f}",
            f"{prefill:.0f}",
            f"{decoding:.1f}",
            f"{decoding / found['llama'][1]:.2f}",
        ]
        for name, (prefill, decoding) in found.items()
    ]
    header = ["model", "weights, MB", "prefill, tokens/s", "decoding, tokens/s", "of Llama's"]
    print(f"{describe_machine()}\n\n{table(header, cells)}")


if __name__ == "__main__":
    main()
