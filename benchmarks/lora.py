"""LoRA on SmolLM2-135M beside stock PEFT in float32: a step's time and memory, and the loss over many steps."""

import argparse
import json
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import kernel_core as kc

from .harness import Contestant, describe_machine, machine, race, table
from .memory import in_new_process, kept_for_backward, peak_of
from .peers import paragraphs, positive
from .quantizing import real_text

MODEL, STOCK = "HuggingFaceTB/SmolLM2-135M-Instruct", "stock"
WIDTHS: dict[str, Any] = {"float32": None, "int8": "int8", "int4": "int4"}
WAYS = (STOCK, *(width + loss for width in WIDTHS for loss in ("", ", fused loss")))
ADAPTED: dict[str, Any] = {"all": "all-linear", "qv": ["q_proj", "v_proj"]}
BATCH, LONGEST, RANK, STEPS = 4, 128, 16, 50
# The distance of the adapters' gradients from the stock ones, over their length, beyond which a step is wrong.
BOUNDS = {"float32": 1e-3, "int8": 0.25, "int4": 1.0}
Batch = Mapping[str, torch.Tensor]


def adapted(way: str, targets: str = "all", **settings: int) -> Any:
    """Each way starts from the same adapters."""
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_cache=False, **settings)
    if way != STOCK:
        width, _, fused = way.partition(", ")
        kc.kernelize(model, quantize=WIDTHS[width], fused_loss=bool(fused))
    torch.manual_seed(0)
    config = LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=ADAPTED[targets], task_type="CAUSAL_LM")
    return get_peft_model(model, config).train()


def padded_batches(count: int) -> list[Batch]:
    """Paragraphs of Python's help in their own order, padded on the right to the longest of each batch."""
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    texts = list(dict.fromkeys(paragraphs(sorted(topics))))
    options = dict(padding=True, padding_side="right", truncation=True, max_length=LONGEST, return_tensors="pt")
    batches = [tokenizer(texts[start : start + BATCH], **options) for start in range(0, count * BATCH, BATCH)]
    return [dict(each, labels=each.input_ids.masked_fill(each.attention_mask == 0, -100)) for each in batches]


class Training:
    def __init__(self, model: Any, rate: float) -> None:
        self.model, self.learning = model, [each for each in model.parameters() if each.requires_grad]
        self.optimizer = torch.optim.AdamW(self.learning, lr=rate, fused=True)  # as Trainer's is

    def step(self, batch: Batch) -> float:
        self.optimizer.zero_grad()
        loss = self.model(**batch).loss
        loss.backward()
        self.optimizer.step()
        return float(loss.detach())

    def verify(self, stock: "Training", bound: float, loss: object) -> None:
        ours, theirs = (torch.cat([each.grad.flatten() for each in one.learning]) for one in (self, stock))
        distance = float((ours - theirs).norm() / theirs.norm())
        assert distance < bound, f"the gradients are {distance:.2g} of their length from the stock ones"


def steps(ways: Sequence[str], targets: str, rounds: int, padded: bool, **settings: int) -> Iterator[dict[str, Any]]:
    """On the batch with the median share of padding. The learning rate is zero, so each turn does the same work."""
    batch = sorted(padded_batches(STEPS), key=lambda each: float(each["attention_mask"].float().mean()))[STEPS // 2]
    if not padded:
        ids = real_text(MODEL, batch["labels"].numel()).view_as(batch["labels"])
        batch = dict(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids)
    trainings = {way: Training(adapted(way, targets, **settings), 0.0) for way in ways}
    contestants = {
        way: Contestant(
            partial(each.step, batch), partial(each.verify, trainings[STOCK], BOUNDS.get(way.split(",")[0], 1.0))
        )
        for way, each in trainings.items()
    }
    for way, seconds in race(contestants, rounds).items():
        model, mask = trainings[way].model, batch["attention_mask"]
        kept = kept_for_backward(partial(model, **batch), model)
        yield dict(way=way, seconds=seconds, megabytes=kept / 1e6, shape=list(mask.shape), real=int(mask.sum()))


def curves(ways: Sequence[str], targets: str, count: int, **settings: int) -> Iterator[dict[str, Any]]:
    batches = padded_batches(count)
    for way in ways:
        training = Training(adapted(way, targets, **settings), 2e-4)
        yield dict(way=way, losses=[training.step(each) for each in batches])


def _peak(way: str, targets: str, length: int, settings: Mapping[str, int]) -> float:
    training, ids = Training(adapted(way, targets, **settings), 0.0), real_text(MODEL, length)[None]
    training.step(dict(input_ids=ids[:, :8], labels=ids[:, :8]))
    training.optimizer.zero_grad()  # the step would free them, and so seem to take that much less
    return peak_of(partial(training.step, dict(input_ids=ids, labels=ids))) / 1e6


def growth(ways: Sequence[str], targets: str, length: int, **settings: int) -> Iterator[dict[str, Any]]:
    for way in ways:
        peaks = [in_new_process(_peak, way, targets, each, settings) for each in (length, 10 * length)]
        yield dict(way=way, tokens=[length, 10 * length], megabytes=peaks)


def _steps_table(rows: list[dict[str, Any]]) -> str:
    stock = rows[0]
    cells = [
        [
            each["way"],
            f"{each['seconds'] * 1e3:.0f}",
            f"{stock['seconds'] / each['seconds']:.2f}x",
            f"{each['megabytes']:.0f}",
            f"{each['megabytes'] / stock['megabytes']:.3f}",
        ]
        for each in rows
    ]
    batch = "{} x {}, {} real tokens".format(*stock["shape"], stock["real"])
    return table([batch, "ms", "speed", "MB kept for backward", "of stock"], cells)


def _curves_table(rows: list[dict[str, Any]]) -> str:
    stock, cells = rows[0]["losses"], []
    for each in rows:
        losses = each["losses"]
        apart = max(abs(ours - theirs) for ours, theirs in zip(losses, stock, strict=True))
        ends = [f"{losses[0]:.4f}", f"{losses[-1]:.4f}", f"{losses[-1] / stock[-1] - 1:+.2%}"]
        cells.append([each["way"], *ends, f"{apart:.1e}"])
    return table([f"{len(stock)} steps", "first loss", "last loss", "against stock", "most apart"], cells)


def _growth_table(rows: list[dict[str, Any]]) -> str:
    peaks = {each["way"]: each["megabytes"] for each in rows}
    cells = [[way, f"{short:.0f}", f"{long:.0f}", f"{long / short:.2f}x"] for way, (short, long) in peaks.items()]
    return table(["a step's peak, MB", *(f"{each} tokens" for each in rows[0]["tokens"]), "growth"], cells)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.lora", description=__doc__)
    parser.add_argument("--part", nargs="+", choices=("step", "curve", "growth"), default=("step", "curve", "growth"))
    parser.add_argument(
        "--way", nargs="+", choices=WAYS[1:], help="by default, those with the fused loss; a step has all"
    )
    parser.add_argument("--unpadded", action="store_true", help="time a step on a batch of the same shape that is full")
    parser.add_argument("--targets", choices=list(ADAPTED), default="all", help="the layers that get adapters")
    parser.add_argument("--rounds", type=positive, default=7)
    parser.add_argument("--steps", type=int, choices=range(1, STEPS + 1), default=STEPS, metavar=f"1..{STEPS}")
    parser.add_argument("--length", type=int, choices=range(8, 513), default=512, metavar="8..512")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    ways = [STOCK, *(options.way or [each for each in WAYS if "fused" in each])]
    parts = {
        "step": (
            steps(ways if options.way else WAYS, options.targets, options.rounds, not options.unpadded),
            _steps_table,
        ),
        "curve": (curves(ways, options.targets, options.steps), _curves_table),
        "growth": (growth(ways, options.targets, options.length), _growth_table),
    }
    results = {name: list(parts[name][0]) for name in options.part}
    if options.json:
        print(json.dumps({"machine": machine(), **results}, indent=2))
    else:
        print(describe_machine(), *(parts[name][1](rows) for name, rows in results.items()), sep="\n\n")


if __name__ == "__main__":
    main()
