"""The benchmarks beside other runtimes measure what they say. Stand-ins take the place of those runtimes."""

import importlib
import wave

import numpy as np
import pytest
import torch
from transformers import T5Config, T5ForConditionalGeneration

pytestmark = pytest.mark.slow


@pytest.fixture
def bench(root, monkeypatch):
    monkeypatch.syspath_prepend(root)
    monkeypatch.setattr("benchmarks.peers.TURN_SECONDS", 1e-9)
    return lambda name: importlib.import_module(f"benchmarks.{name}")


def test_an_encoders_error_counts_real_tokens_only_and_a_wrong_one_is_not_timed(bench):
    batch = dict(states=torch.randn(2, 3, 8), attention_mask=torch.tensor([[1, 1, 1], [1, 0, 0]]))

    def compare(**encoders):
        return bench("encoders").compare(encoders, lambda batch: batch["states"], [batch], turns=1)

    _, errors = compare(
        unpadded=lambda batch: batch["states"] * batch["attention_mask"][..., None],
        rounded=lambda batch: batch["states"] * 1.1,
    )
    assert errors == pytest.approx(dict(unpadded=0, rounded=0.1))
    for factor in (-1, torch.nan):
        with pytest.raises(AssertionError, match="peer gave a wrong result"):
            compare(peer=lambda batch, factor=factor: batch["states"] * factor)


def test_ratios_are_against_the_best_peer_for_each_figure(bench):
    row = bench("encoders").Row(
        "a/b", "full", [(16, 128)], 1, {"kernel-core": 2, "x": 3, "y": 8}, {"kernel-core": 1, "x": 9, "y": 4}
    )
    assert (row.speedup, row.error_ratio) == (1.5, 0.25)


def test_each_scenario_has_the_batches_that_it_names(bench):
    encoders = bench("encoders")
    try:
        queries, padded, (full,) = (
            encoders.batches_of(encoders.MODELS["minilm"], each, 2) for each in encoders.TARGETS
        )
    except OSError as error:
        pytest.skip(f"cannot fetch the tokenizer: {error!s:.200}")
    assert [len(each["input_ids"]) for each in queries + padded] == [1] * 8 + [16] * 2
    lengths = padded[0]["attention_mask"].sum(1).tolist()
    assert lengths not in (sorted(lengths), sorted(lengths, reverse=True))
    assert full["input_ids"].shape == (16, 128)
    assert full["input_ids"].all()  # 0 is the padding


@torch.no_grad()
def test_a_generator_that_stops_early_or_scores_wrongly_is_not_timed(bench, monkeypatch):
    tasks, seq2seq = bench("seq2seq_tasks"), bench("seq2seq")
    monkeypatch.setattr(seq2seq, "MOST_TOKENS", 6)
    torch.manual_seed(0)
    sizes = dict(d_model=16, d_kv=4, d_ff=16, num_layers=1, num_heads=2, vocab_size=64)
    stock = T5ForConditionalGeneration(T5Config(**sizes, decoder_start_token_id=0)).eval()
    right = tasks.through_transformers(stock)

    def compare(generate=right.generate, score=right.score):
        return seq2seq.compare({"peer": tasks.Generator(generate, score)}, stock, "", [torch.tensor([[5, 6, 1]])], 1)

    row = compare(lambda *case: [*right.generate(*case)[:3], -1, -1, -1], lambda *case: right.score(*case) - 0.25)
    assert (row.new_tokens, row.equal_tokens, row.errors) == ([6], {"peer": 0.5}, {"peer": pytest.approx(0.25)})
    with pytest.raises(AssertionError, match=r"it made \[5\] tokens; expected \[6\]"):
        compare(generate=lambda source, count: right.generate(source, count - 1))
    with pytest.raises(AssertionError, match="log-probabilities are off by 2"):
        compare(score=lambda *case: right.score(*case) - 2)


def test_a_conversion_is_kept_only_once_it_is_whole(bench, tmp_path):
    def convert(write):
        return bench("peers").converted(tmp_path, "owner/model", "peer 1.0", write)

    def interrupted(folder):
        (folder / "weights").write_text("half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(interrupted)
    convert(lambda folder: (folder / "weights").write_text("whole"))
    assert (convert(pytest.fail) / "weights").read_text() == "whole"


def test_a_recording_is_mixed_to_one_channel_or_refused_with_the_cause(bench, tmp_path):
    path, read = tmp_path / "speech.wav", bench("speech").read

    def record(rate):
        with wave.open(str(path), "wb") as file:
            file.setparams((2, 2, rate, 0, "NONE", ""))
            file.writeframes(np.array([[2**14, 0], [-(2**15), -(2**15)]], "<i2").tobytes())

    with pytest.raises(ValueError, match="No such file"):
        read(path)
    record(16_000)
    assert read(path).tolist() == [0.25, -1]
    record(44_100)
    with pytest.raises(ValueError, match="at 44100 Hz; expected 16 bits at 16000 Hz"):
        read(path)
    path.write_text("This is not a recording.")
    with pytest.raises(ValueError, match="is no WAV file"):
        read(path)
