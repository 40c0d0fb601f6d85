"""The speed and the size of a model that generates."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import DynamicCache

NEW_TOKENS = 64
Timed = Callable[[torch.Tensor, int], tuple[float, float]]  # seconds to the first new token, and to the last


def through_generate(model: Any) -> Timed:
    """One call stops at the first token, and another goes on from its cache."""

    def timed(tokens: torch.Tensor, count: int) -> tuple[float, float]:
        options = dict(cache=DynamicCache(config=model.config), do_sample=False)
        length, start, seconds = tokens.shape[1], time.perf_counter(), []
        for more in (1, count - 1):
            tokens = model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=more, **options)
            seconds.append(time.perf_counter() - start)
        assert tokens.shape[1] == length + count, "generate stopped early"
        return seconds[0], seconds[1]

    return timed


def speeds(contestants: dict[str, Timed], prompts: torch.Tensor, rounds: int) -> dict[str, tuple[float, float]]:
    """Median prefill and decoding tokens per second. Decoding is the time that 63 more tokens add to the first."""
    turns: dict[str, list[tuple[float, float]]] = {name: [] for name in contestants}
    for timed in contestants.values():
        timed(prompts[:, :8], 2)
    for round_ in range(rounds):
        for name in list(contestants)[:: -1 if round_ % 2 else 1]:
            turns[name].append(contestants[name](prompts, NEW_TOKENS))
    result = {}
    for name, times in turns.items():
        prefill = statistics.median(first for first, _ in times)
        decoding = statistics.median(last - first for first, last in times)
        result[name] = (prompts.numel() / prefill, len(prompts) * (NEW_TOKENS - 1) / decoding)
    return result


def weight_bytes(model: Any) -> int:
    storages = (each.untyped_storage() for each in (*model.state_dict().values(), *model.buffers()))
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())
