"""Mixtures of experts beside a dense model with as many active weights, all in int8."""

import json
from typing import Any

import torch

import kernel_core as kc

from .decoders import GROUPED, PROMPT, decoder, options, random_model
from .generating import speeds, through_generate, weight_bytes
from .harness import describe_machine, machine, table

# In each, a token meets 1,536 inner features in a layer, as it does in SmolLM2-135M.
FAMILIES: dict[str, dict[str, Any]] = {
    "mixtral": dict(num_local_experts=8, num_experts_per_tok=2, intermediate_size=768),
    "granitemoe": dict(num_local_experts=16, num_experts_per_tok=4, intermediate_size=384),
    "qwen3_moe": dict(num_experts=32, num_experts_per_tok=8, moe_intermediate_size=192, norm_topk_prob=True),
    "olmoe": dict(num_experts=32, num_experts_per_tok=8, intermediate_size=192),
    "qwen2_moe": dict(
        num_experts=16, num_experts_per_tok=4, moe_intermediate_size=256, shared_expert_intermediate_size=512
    ),
}


def mixture(family: str, layers: int) -> tuple[Any, int]:
    """With random weights, whose routers spread the tokens over all experts; and its bytes in float32."""
    model = random_model(family, GROUPED | FAMILIES[family], layers)
    floats = weight_bytes(model)
    return kc.kernelize(model, quantize="int8"), floats


def main() -> None:
    args = options("mixtures", __doc__, list(FAMILIES))
    torch.manual_seed(0)
    with torch.no_grad():
        dense = decoder("llama", args.layers)
        models = {"llama": (dense, 4 * dense.num_parameters())}
        models |= {name: mixture(name, args.layers) for name in args.model}
        prompt = torch.randint(5, 40000, (1, PROMPT))
        found = speeds({name: through_generate(model) for name, (model, _) in models.items()}, prompt, args.rounds)
    rows: list[dict[str, Any]] = [
        dict(
            model=name,
            megabytes=weight_bytes(model) / 1e6,
            of_float32=weight_bytes(model) / floats,
            prefill=found[name][0],
            decoding=found[name][1],
            of_dense=found[name][1] / found["llama"][1],
        )
        for name, (model, floats) in models.items()
    ]
    if args.json:
        print(json.dumps({"machine": machine(), "results": rows}, indent=2))
        return
    styles = ("", ".0f", ".1%", ".0f", ".1f", ".2f")
    cells = [list(map(format, row.values(), styles)) for row in rows]
    header = ["model", "weights, MB", "of float32", "prefill, tokens/s", "decoding, tokens/s", "of Llama's"]
    print(f"{describe_machine()}\n\n{table(header, cells)}")


if __name__ == "__main__":
    main()
