"""Transcription and translation, each through Transformers and through CTranslate2, from the same prepared input."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, GenerationConfig

from .peers import converted, load, versions


@dataclass(frozen=True)
class Generator:
    generate: Callable[[torch.Tensor, int], list[int]]  # exactly that many new tokens, greedily
    score: Callable[[torch.Tensor, list[int]], torch.Tensor]  # each token's log-probability, given those before it


def greedy(model: Any, source: torch.Tensor, **lengths: int) -> list[int]:
    """The new tokens, without the one that ends the text."""
    if model.config.model_type == "whisper":
        tokens = model.generate(source, language="en", task="transcribe", do_sample=False, num_beams=1, **lengths)[0]
    else:
        tokens = model.generate(source, do_sample=False, num_beams=1, **lengths)[0, 1:]
    return [token for token in tokens.tolist() if token != model.generation_config.eos_token_id]


def _whisper_prompt(name: str) -> list[int]:
    vocabulary = AutoTokenizer.from_pretrained(name).get_vocab()
    return [vocabulary[f"<|{token}|>"] for token in ("startoftranscript", "en", "transcribe", "notimestamps")]


def through_transformers(model: Any) -> Generator:
    start, vocabulary = [model.config.decoder_start_token_id], None
    if model.config.model_type == "whisper":
        start = _whisper_prompt(model.name_or_path)
        vocabulary = model.config.eos_token_id  # CTranslate2 gives probabilities among the text tokens only

    def score(source: torch.Tensor, tokens: list[int]) -> torch.Tensor:
        logits = model(source, decoder_input_ids=torch.tensor([start + tokens[:-1]])).logits
        scores: torch.Tensor = logits[0, len(start) - 1 :, :vocabulary].log_softmax(-1)
        return scores[range(len(tokens)), tokens]

    return Generator(lambda source, count: greedy(model, source, min_new_tokens=count, max_new_tokens=count), score)


def through_ctranslate2(model: Any, cache: Path, dtype: str = "int8") -> Generator:
    ct2, name = load("ctranslate2"), model.name_or_path

    def write(folder: Path) -> None:
        ct2.converters.TransformersConverter(name).convert(str(folder), quantization=dtype, force=True)

    folder = str(converted(cache, name, f"{versions('ctranslate2')}, {dtype}", write))
    options = dict(device="cpu", compute_type=dtype, intra_threads=torch.get_num_threads())
    if model.config.model_type == "whisper":
        return _transcriber(ct2.models.Whisper(folder, **options), name, ct2.StorageView.from_array)
    return _translator(ct2.Translator(folder, **options), name)


def _transcriber(whisper: Any, name: str, view: Callable[[object], object]) -> Generator:
    start = _whisper_prompt(name)
    config: Any = GenerationConfig.from_pretrained(name)
    suppressed = [*config.suppress_tokens, config.eos_token_id]  # it has no least length

    def generate(source: torch.Tensor, count: int) -> list[int]:
        length = max(2 * count, count + len(start) - 1)  # it makes at most half of max_length
        results = whisper.generate(
            view(source.numpy()), [start], beam_size=1, max_length=length, suppress_tokens=suppressed
        )
        return list(results[0].sequences_ids[0])

    def score(source: torch.Tensor, tokens: list[int]) -> torch.Tensor:
        (aligned,) = whisper.align(view(source.numpy()), start[:-1], [tokens], source.shape[-1])
        return torch.tensor(aligned.text_token_probs).log()

    return Generator(generate, score)


def _translator(translator: Any, name: str) -> Generator:
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    pieces = tokenizer.convert_ids_to_tokens

    def generate(source: torch.Tensor, count: int) -> list[int]:
        (result,) = translator.translate_batch(
            [pieces(source[0].tolist())], beam_size=1, min_decoding_length=count, max_decoding_length=count
        )
        return list(tokenizer.convert_tokens_to_ids(result.hypotheses[0]))

    def score(source: torch.Tensor, tokens: list[int]) -> torch.Tensor:
        (result,) = translator.score_batch([pieces(source[0].tolist())], [pieces(tokens)])
        return torch.tensor(result.log_probs[: len(tokens)])  # it scores the end of the text too

    return Generator(generate, score)
