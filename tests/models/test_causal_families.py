"""Every causal family of Transformers that builds from a tiny config gives the stock logits and tokens.

A sample runs by default. KC_ALL_CASES=1 runs all of them, and counts those that replay every layer.
"""

import os

import pytest
import torch
from torch.testing import assert_close

import kernel_core as kc

transformers = pytest.importorskip("transformers")
built = pytest.importorskip("tests.models.tiny").built
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning", "ignore::DeprecationWarning")

ALL = list(transformers.AutoModelForCausalLM._model_mapping._model_mapping)
REPLAYED = ["llama", "gemma3_text", "phi3", "gpt_neox", "gpt2", "cohere2", "olmo2", "opt", "bloom", "gptj", "falcon"]
REPLAYED += ["mixtral"]
AS_WRITTEN = ["gpt_oss"]
WINDOWS = {r"sliding_window(_size)?|window_size|attention_chunk_size": 6}


def generated(model):
    """One prompt, and a padded batch; both go on past the window."""
    ids = torch.randint(5, 100, (3, 5), generator=torch.Generator().manual_seed(0))
    mask = torch.tensor([[1] * 5, [0, 0, 1, 1, 1], [0, 1, 1, 1, 1]])
    options = dict(
        max_new_tokens=5, min_new_tokens=5, do_sample=False, return_dict_in_generate=True, output_logits=True
    )
    torch.manual_seed(0)  # some draw even in evaluation
    runs = [model.generate(ids[:rows], attention_mask=mask[:rows], **options) for rows in (1, 3)]
    return [(each.sequences, torch.stack(each.logits)) for each in runs]


def stock(family):
    errors = []
    for model in built(family, transformers.AutoModelForCausalLM, WINDOWS):
        try:
            if isinstance(model, Exception):
                raise model
            for parameter in model.parameters():  # ones and zeros would hide a norm's weight or a bias that is dropped
                parameter.add_(torch.randn_like(parameter), alpha=0.1 if parameter.ndim == 1 else 0.03)
            expected = generated(model)
            assert all(logits.isfinite().all() for _, logits in expected), "not finite"
            return model, expected
        except Exception as error:
            errors.append(f"{type(error).__name__}: {error!s:.100}")
    return None, errors[0]


def layers_as_written(model, expected):
    """Why each layer that was ever called ran as written, once the outputs are found to be the stock ones."""
    for (tokens, logits), (stock_tokens, stock_logits) in zip(generated(kc.kernelize(model)), expected, strict=True):
        assert_close(logits, stock_logits, rtol=0, atol=1e-4 * float(stock_logits.abs().max()))
        assert torch.equal(tokens, stock_tokens)
    report = kc.report(model)
    details = [each.detail for each in (*report.replaced, *report.left) if each.kind == "layer"]
    if not any("replayed as" in each or "as written" in each for each in details):
        return ["no layer was called"]
    return [each for each in details if "as written" in each]


@pytest.mark.parametrize("family", REPLAYED + AS_WRITTEN)
def test_a_family_gives_the_stock_logits_and_tokens(family):
    model, expected = stock(family)
    assert model, expected
    assert bool(layers_as_written(model, expected)) == (family in AS_WRITTEN)


def test_a_state_space_model_does_too():
    """Its layer makes a module on each call, which cannot be replayed once Dynamo has patched `Module.__init__`."""
    assert all("ClassInstantier" in each for each in layers_as_written(*stock("mamba")))


@pytest.mark.skipif(not os.environ.get("KC_ALL_CASES"), reason="it takes minutes; KC_ALL_CASES=1 runs it")
def test_all_families_do_and_most_replay_every_layer():
    reasons = {}
    for family in ALL:
        model, expected = stock(family)
        if model:
            reasons[family] = layers_as_written(model, expected)[:1]
            print(family, *reasons[family])
    whole = sum(not each for each in reasons.values())
    print(f"{whole} of {len(reasons)} replay every layer")
    assert whole >= 105
