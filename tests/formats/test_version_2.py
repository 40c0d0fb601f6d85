"""The formats' second versions. Every later release must pass these tests: never write the samples again."""

import hashlib
import json
from pathlib import Path

import pytest
import torch

import kernel_core as kc

HERE = Path(__file__).parent
CHECKPOINT = HERE / "checkpoint-2"


def test_the_samples_are_the_bytes_that_were_written():
    digest = hashlib.sha256(
        b"".join(each.read_bytes() for each in sorted([*HERE.glob("*-v2*"), *CHECKPOINT.iterdir()]))
    )
    assert digest.hexdigest() == "baddbd1d789f038d7a83db8ded99ba14034f19a08fe792ba012b383db71a3ac7"


@pytest.mark.parametrize("pickled", [False, True])
def test_a_quantized_model_whose_keys_transformers_would_convert(pickled):
    transformers = pytest.importorskip("transformers")
    import kernel_core.hf_quantizer  # noqa: F401

    if pickled:
        pytest.importorskip("kernels", reason="the sample holds an object of Transformers that 5.17 lacks")
        model = torch.load(HERE / "model-v2.pt", weights_only=False)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(CHECKPOINT)
    attention = model.model.layers[0].self_attn
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert (model.lm_head.weight.bits, attention.q_proj.weight.bits) == (8, 4)
    assert type(attention.o_proj.weight) is torch.nn.Parameter
    expected = json.loads((CHECKPOINT / "expected.json").read_text())
    with torch.no_grad(), kc.use(only="cpu_ref"):  # which rounds no input
        logits = model(torch.tensor([expected["input_ids"]])).logits[0, -1]
    torch.testing.assert_close(logits, torch.tensor(expected["logits"]), rtol=2e-4, atol=2e-4)


def test_a_profile_that_rejects_a_kernel(add_backend):
    add_backend("sample", kc.Kernel("softmax", lambda x: x * 2, name="wrong"), priority=100)
    with kc.use(profile=HERE / "profile-v2.json"):
        reasons = {each.id: each.reason for each in kc.explain("softmax", kc.TensorSpec((700,))).candidates}
    assert "32 of 32 values are wrong" in reasons["sample/wrong"]
