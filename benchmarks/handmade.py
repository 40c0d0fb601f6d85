"""A GPT written with `F.linear`, its own norm and its own attention, under each backend of `torch.compile`."""

import argparse
import json
import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .harness import Contestant, describe_machine, machine, race, table

_CALLS = ((1, 1), (1, 64), (1, 512), (8, 128))  # samples and tokens
_BACKENDS = ("inductor", "kernel_core")


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        shapes = ((3 * width, width), (width, width), (4 * width, width), (width, 4 * width))
        self.qkv, self.out, self.up, self.down = (nn.Parameter(torch.randn(each) * each[1] ** -0.5) for each in shapes)
        self.first_gain, self.second_gain = (nn.Parameter(1 + torch.randn(width) / 10) for _ in range(2))
        self.heads, self.eps = heads, 1e-5

    def norm(self, x: Tensor, gain: Tensor) -> Tensor:
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps) * gain

    def forward(self, x: Tensor, visible: Tensor) -> Tensor:
        batch, length, width = x.shape
        projected = F.linear(self.norm(x, self.first_gain), self.qkv).chunk(3, 2)
        q, k, v = (each.view(batch, length, self.heads, -1).transpose(1, 2) for each in projected)
        scores = q @ k.transpose(-2, -1) * (1 / math.sqrt(k.size(-1)))
        weights = F.softmax(scores.masked_fill(visible[:length, :length] == 0, -math.inf), -1)
        x = x + F.linear((weights @ v).transpose(1, 2).contiguous().view(batch, length, width), self.out)
        return x + F.linear(F.gelu(F.linear(self.norm(x, self.second_gain), self.up)), self.down)


class GPT(nn.Module):
    visible: Tensor

    def __init__(self, width: int = 384, heads: int = 6, layers: int = 6, vocabulary: int = 4096) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, width), nn.Embedding(512, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.register_buffer("visible", torch.ones(512, 512).tril())

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.places(torch.arange(tokens.shape[1], device=tokens.device))
        for block in self.blocks:
            x = block(x, self.visible)
        logits: Tensor = F.linear(x, self.tokens.weight) / x.shape[-1]
        return logits


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.handmade", description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    torch.manual_seed(0)
    model, found = GPT().eval(), {}
    for shape in _CALLS:
        torch.compiler.reset()
        tokens = torch.randint(model.tokens.num_embeddings, shape)
        runs = {"eager": model} | {name: torch.compile(model, backend=name, dynamic=False) for name in _BACKENDS}
        with torch.no_grad():
            verify = partial(torch.testing.assert_close, expected=model(tokens), rtol=1e-4, atol=1e-4)
            contestants = {name: Contestant(partial(run, tokens), verify) for name, run in runs.items()}
            found["{} x {}".format(*shape)] = race(contestants, args.rounds, 0.05)
    if args.json:
        print(json.dumps({"machine": machine(), "seconds": found}, indent=2))
        return
    rows = [
        [call, *(f"{each * 1e3:.2f}" for each in times.values()), f"{times['inductor'] / times['kernel_core']:.2f}x"]
        for call, times in found.items()
    ]
    print(f"{describe_machine()}\n\n{table(['tokens', 'eager, ms', *_BACKENDS, 'beside Inductor'], rows)}")


if __name__ == "__main__":
    main()
