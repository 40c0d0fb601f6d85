"""Whisper and Flan-T5 in int8 through `model.generate`, beside CTranslate2: time, and error against float32.

Whisper transcribes speech that `flite` synthesizes from real text, or a WAV file. Flan-T5 translates that text into
German. Each side makes, greedily, as many tokens as float32 does. Tokenizing and the spectrogram are not timed.
"""

import copy
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoFeatureExtractor, AutoModelForSeq2SeqLM, AutoModelForSpeechSeq2Seq, AutoTokenizer

import kernel_core as kc

from . import speech
from .harness import Contestant, table
from .peers import OURS, paragraphs, parser_for, positive, race_apart, show, versions
from .quantizing import TOPICS
from .seq2seq_tasks import Generator, greedy, through_ctranslate2, through_transformers

MODELS = {"whisper": "openai/whisper-base", "t5": "google/flan-t5-small"}
PEER = "CTranslate2"
TARGET = 1.3
WORDS = {"short": range(10, 21), "long": range(50, 71)}  # a long passage is spoken within Whisper's 30 seconds
MOST_TOKENS = 128
BOUND = 1.0  # nats; beyond it, log-probabilities are wrong rather than rounded


@dataclass(frozen=True)
class Row:
    model: str
    scenario: str
    new_tokens: list[int]
    milliseconds: dict[str, float]  # for an input
    errors: dict[str, float]  # RMS, of the teacher-forced log-probabilities of float32's tokens
    equal_tokens: dict[str, float]  # the share of float32's tokens that its own text has, in order


def texts_of(scenario: str) -> list[str]:
    return [text for text in paragraphs(TOPICS) if len(text.split()) in WORDS[scenario]]


def spectrogram(name: str, samples: Any) -> torch.Tensor:
    extractor = AutoFeatureExtractor.from_pretrained(name)
    features: torch.Tensor = extractor(samples, sampling_rate=speech.RATE, return_tensors="pt").input_features
    return features.contiguous()


def sources_of(model: Any, texts: Sequence[str]) -> list[torch.Tensor]:
    if model.config.model_type == "whisper":
        return [spectrogram(model.name_or_path, speech.synthesize(text)) for text in texts]
    tokenizer = AutoTokenizer.from_pretrained(model.name_or_path)
    return [tokenizer(f"Translate to German: {text}", return_tensors="pt").input_ids for text in texts]


def compare(
    generators: Mapping[str, Generator], stock: Any, scenario: str, sources: Sequence[torch.Tensor], turns: int
) -> Row:
    cases = [(source, greedy(stock, source, max_new_tokens=MOST_TOKENS)) for source in sources]
    counts = [len(tokens) for _, tokens in cases]
    errors: dict[str, float] = {}
    equal: dict[str, float] = {}

    def scores(generator: Generator) -> torch.Tensor:
        return torch.cat([generator.score(source, tokens) for source, tokens in cases])

    def run(generator: Generator) -> list[list[int]]:
        return [generator.generate(source, len(tokens)) for source, tokens in cases]

    def verify(name: str, made: Any) -> None:
        assert [*map(len, made)] == counts, f"it made {[*map(len, made)]} tokens; expected {counts}"
        matchers = (SequenceMatcher(None, a, b, autojunk=False) for a, (_, b) in zip(made, cases, strict=True))
        equal[name] = sum(block.size for each in matchers for block in each.get_matching_blocks()) / sum(counts)
        errors[name] = float((scores(generators[name]) - truth).square().mean().sqrt())
        assert errors[name] < BOUND, f"its log-probabilities are off by {errors[name]:.2f}"
        assert equal[name] > 0.2, f"it made {equal[name]:.0%} of float32's tokens"  # one other token changes the rest

    truth = scores(through_transformers(stock))
    contestants = {name: Contestant(partial(run, each), partial(verify, name)) for name, each in generators.items()}
    milliseconds = {name: seconds * 1e3 / len(cases) for name, seconds in race_apart(contestants, turns).items()}
    return Row(stock.name_or_path, scenario, counts, milliseconds, errors, equal)


def as_text(rows: Sequence[Row]) -> str:
    names, times, errors = (OURS, PEER), [], []
    for row in rows:
        case = [row.model.partition("/")[2], row.scenario]
        speedup = f"{row.milliseconds[PEER] / row.milliseconds[OURS]:.2f}x"
        figures = [f"{row.milliseconds[name]:.0f}" for name in names]
        times.append([*case, ", ".join(map(str, row.new_tokens)), *figures, speedup, f"{TARGET}x"])
        errors.append([*case, *(f"{row.errors[name]:.4f}, {row.equal_tokens[name]:.0%}" for name in names)])
    return "\n\n".join(
        [
            "Median milliseconds for an input:",
            table(["model", "scenario", "new tokens", *names, "speed", "target"], times),
            "Against float32: RMS error of teacher-forced log-probabilities, and the share of equal tokens:",
            table(["model", "scenario", *names], errors),
        ]
    )


def main(arguments: Sequence[str] | None = None) -> None:
    parser = parser_for("seq2seq", __doc__, MODELS)
    parser.add_argument("--scenario", nargs="+", choices=list(WORDS), default=list(WORDS))
    parser.add_argument("--inputs", type=positive, default=3, help="how many passages, each in a call of its own")
    parser.add_argument("--wav", type=Path, help="English at 16 kHz; its first 30 s replace Whisper's scenarios")
    args = parser.parse_args(arguments)
    if args.inputs > (most := min(len(texts_of(scenario)) for scenario in args.scenario)):
        parser.error(f"--inputs is {args.inputs}; the text has {most}")
    if args.wav and "whisper" not in args.model:
        parser.error("--wav is for Whisper, which --model leaves out")
    try:
        recording = speech.read(args.wav) if args.wav else None
    except ValueError as error:
        parser.error(str(error))

    logging.getLogger("transformers").setLevel(logging.ERROR)  # Whisper warns about its own settings in every call
    rows: list[Row] = []
    for key in args.model:
        loader = AutoModelForSpeechSeq2Seq if key == "whisper" else AutoModelForSeq2SeqLM
        stock = loader.from_pretrained(MODELS[key], dtype=torch.float32)
        if key == "whisper" and recording is not None:
            cases = {args.wav.name: [spectrogram(MODELS[key], recording)]}
        else:
            cases = {scenario: sources_of(stock, texts_of(scenario)[: args.inputs]) for scenario in args.scenario}
        ours = kc.kernelize(copy.deepcopy(stock), quantize="int8")
        generators = {OURS: through_transformers(ours), PEER: through_ctranslate2(stock, args.cache)}
        with torch.inference_mode():
            rows += [compare(generators, stock, scenario, sources, args.turns) for scenario, sources in cases.items()]
    described = versions("ctranslate2")
    if "whisper" in args.model:
        described += f"; speech {f'from {args.wav}' if args.wav else 'synthesized by flite'}"
    show(rows, as_text, described, as_json=args.json)


if __name__ == "__main__":
    main()
