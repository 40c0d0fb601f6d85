"""Text encoders in int8 on real text, beside ONNX Runtime and OpenVINO: time, and error against float32."""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers import AutoModel, AutoTokenizer

import kernel_core as kc

from .encoder_peers import PEERS, Batch, Encoder
from .harness import Contestant, table
from .peers import OURS, paragraphs, parser_for, positive, race_apart, show, versions
from .quantizing import TOPICS, real_text

MODELS = {"minilm": "sentence-transformers/all-MiniLM-L6-v2", "bert": "google-bert/bert-base-uncased"}
TARGETS = {"query": 1.0, "padded": 1.3, "full": 0.9}  # our speed over the faster peer's
ERROR_TARGET = 0.5  # our error over the better peer's
BATCH, FULL_LENGTH, LONGEST, QUERIES = 16, 128, 256, 8
# Beyond these, a result is wrong rather than rounded. Unrelated states are at about 1.
OUR_BOUND, PEER_BOUND = 0.15, 0.7


@dataclass(frozen=True)
class Row:
    model: str
    scenario: str
    shapes: list[tuple[int, ...]]
    real_tokens: float  # their share
    milliseconds: dict[str, float]  # for a batch
    errors: dict[str, float]

    @property
    def speedup(self) -> float:
        return min(ms for name, ms in self.milliseconds.items() if name != OURS) / self.milliseconds[OURS]

    @property
    def error_ratio(self) -> float:
        return self.errors[OURS] / min(error for name, error in self.errors.items() if name != OURS)


def batches_of(name: str, scenario: str, count: int) -> list[Batch]:
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    encode = partial(tokenizer, padding=True, truncation=True, max_length=LONGEST, return_tensors="pt")
    passages = paragraphs(TOPICS)
    if scenario == "query":
        sentences = (sentence for text in passages for sentence in re.split(r"(?<=\.) (?=[A-Z])", text))
        return [encode(each) for each in sentences if 6 <= len(each.split()) <= 12][:QUERIES]
    if scenario == "padded":
        return [encode(passages[start : start + BATCH]) for start in range(0, count * BATCH, BATCH)]
    rows = real_text(name, 1 + BATCH * (FULL_LENGTH - 2))[1:].view(BATCH, -1)  # without the first [CLS]
    first, last = (torch.full((BATCH, 1), token) for token in (tokenizer.cls_token_id, tokenizer.sep_token_id))
    ids = torch.cat([first, rows, last], dim=1)
    return [dict(input_ids=ids, attention_mask=torch.ones_like(ids), token_type_ids=torch.zeros_like(ids))]


def through(model: Any) -> Encoder:
    return lambda batch: model(**batch).last_hidden_state


def compare(
    encoders: Mapping[str, Encoder], stock: Encoder, batches: Sequence[Batch], turns: int
) -> tuple[dict[str, float], dict[str, float]]:
    """Each one's milliseconds for a batch, and the relative RMS error of its hidden states at the real tokens."""
    errors: dict[str, float] = {}

    def run(encoder: Encoder) -> list[torch.Tensor]:
        return [encoder(batch) for batch in batches]

    def real(states: Any) -> torch.Tensor:
        return torch.cat([each[batch["attention_mask"].bool()] for each, batch in zip(states, batches, strict=True)])

    def verify(name: str, states: object) -> None:
        errors[name] = float((real(states) - truth).norm() / truth.norm())
        assert errors[name] < (OUR_BOUND if name == OURS else PEER_BOUND), f"its error is {errors[name]:.1%}"

    truth = real(run(stock))
    contestants = {name: Contestant(partial(run, each), partial(verify, name)) for name, each in encoders.items()}
    return {name: seconds * 1e3 / len(batches) for name, seconds in race_apart(contestants, turns).items()}, errors


def measure(name: str, peers: Mapping[str, Encoder], scenarios: Sequence[str], count: int, turns: int) -> Iterator[Row]:
    stock = AutoModel.from_pretrained(name, dtype=torch.float32)
    for scenario in scenarios:
        options: dict[str, Any] = {"drop_padding": True} if scenario == "padded" else {}
        ours = kc.kernelize(copy.deepcopy(stock), quantize="int8", **options)
        batches = batches_of(name, scenario, count)
        with torch.inference_mode():
            milliseconds, errors = compare({OURS: through(ours), **peers}, through(stock), batches, turns)
        masks = [batch["attention_mask"] for batch in batches]
        share = sum(int(mask.sum()) for mask in masks) / sum(mask.numel() for mask in masks)
        yield Row(name, scenario, [tuple(mask.shape) for mask in masks], share, milliseconds, errors)


def as_text(rows: Sequence[Row]) -> str:
    names, times, errors = list(rows[0].milliseconds), [], []
    for row in rows:
        case = [row.model.partition("/")[2], row.scenario]
        lengths = sorted({length for _, length in row.shapes})
        shape = f"{row.shapes[0][0]} x {lengths[0]}" + (f" to {lengths[-1]}" if len(lengths) > 1 else "")
        figures = [f"{row.milliseconds[name]:.4g}" for name in names]
        speedup, target = f"{row.speedup:.2f}x", f"{TARGETS[row.scenario]}x"
        times.append([*case, shape, f"{row.real_tokens:.0%}", *figures, speedup, target])
        figures = [f"{row.errors[name]:.2%}" for name in names]
        errors.append([*case, *figures, f"{row.error_ratio:.2f}", f"at most {ERROR_TARGET}"])
    return "\n\n".join(
        [
            "Median milliseconds for a batch:",
            table(["model", "scenario", "batch", "real tokens", *names, "speed over the faster", "target"], times),
            "Relative RMS error of the real tokens' last hidden states, against float32:",
            table(["model", "scenario", *names, "over the better", "target"], errors),
        ]
    )


def main(arguments: Sequence[str] | None = None) -> None:
    parser = parser_for("encoders", __doc__, MODELS)
    parser.add_argument("--scenario", nargs="+", choices=list(TARGETS), default=list(TARGETS))
    parser.add_argument("--batches", type=positive, default=4, help="how many padded batches")
    args = parser.parse_args(arguments)
    if args.batches > (most := len(paragraphs(TOPICS)) // BATCH):
        parser.error(f"--batches is {args.batches}; the text has {most}")

    rows: list[Row] = []
    for name in map(MODELS.__getitem__, args.model):
        peers = {peer: prepare(name, args.cache) for peer, prepare in PEERS.items()}
        rows += measure(name, peers, args.scenario, args.batches, args.turns)
    described = versions("onnxruntime", "openvino", "nncf")
    show(rows, as_text, described, as_json=args.json)


if __name__ == "__main__":
    main()
