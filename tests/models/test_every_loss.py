"""Every language model of Transformers that builds from a tiny config has its own loss under `fused_loss`.

A sample, which must be fused, runs by default, and all of them with KC_ALL_CASES=1.
"""

import copy
import os

import pytest
import torch
from torch.testing import assert_close

import kernel_core as kc

transformers = pytest.importorskip("transformers")
built = pytest.importorskip("tests.models.tiny").built
auto = transformers.models.auto.modeling_auto
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning", "ignore::DeprecationWarning")

TASKS = ("CausalLM", "MaskedLM", "Seq2SeqLM")
ALL = [
    (family, task) for task in TASKS for family in getattr(auto, f"AutoModelFor{task}")._model_mapping._model_mapping
]
SAMPLE = [
    ("cohere", "CausalLM"),  # it scales its logits
    ("bart", "Seq2SeqLM"),  # it adds a buffer to them
    ("roberta", "MaskedLM"),
]


def step(model):
    ids = torch.randint(5, 100, (2, 8), generator=torch.Generator().manual_seed(0))
    torch.manual_seed(0)  # some draw even in evaluation
    with torch.enable_grad():
        out = model(input_ids=ids, labels=ids.masked_fill(ids % 4 == 0, -100))
        out.loss.backward()
    return out, {name: each.grad for name, each in model.named_parameters()}


def stock(family, task):
    """A model that has not run, and what its copy gave."""
    errors = []
    for model in built(family, getattr(auto, f"AutoModelFor{task}")):
        try:
            if isinstance(model, Exception):
                raise model
            out, grads = step(copy.deepcopy(model))
            assert all(each.isfinite().all() for each in (out.loss, *grads.values()) if each is not None), "not finite"
            return model, out, grads
        except Exception as error:
            errors.append(f"{type(error).__name__}: {error!s:.100}")
    return pytest.skip(f"no tiny model with a loss: {errors[0]}")


@pytest.mark.parametrize(("family", "task"), ALL if os.environ.get("KC_ALL_CASES") else SAMPLE)
def test_a_family_has_its_own_loss_gradients_and_logits(family, task, record_property):
    model, expected, expected_grads = stock(family, task)
    try:
        kc.kernelize(model, fused_loss=True, skip=torch.nn.ModuleList)
    except kc.ArgumentError as error:
        if (family, task) in SAMPLE:
            raise
        pytest.skip(str(error)[:100])
    out, grads = step(model)
    report = kc.report(model)
    told = [each.detail for each in (*report.replaced, *report.left) if each.kind == "loss"]
    record_property("loss", told)
    assert (family, task) not in SAMPLE or "the last loss was fused as linear_cross_entropy" in told
    assert_close(out.loss, expected.loss, rtol=1e-5, atol=1e-5)
    assert_close(out.logits, expected.logits, rtol=1e-4, atol=1e-4)
    largest = max(float(each.abs().max()) for each in expected_grads.values() if each is not None and each.numel())
    assert_close(grads, expected_grads, rtol=0, atol=1e-4 * largest)
