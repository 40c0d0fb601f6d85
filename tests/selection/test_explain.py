import json

import pytest
import torch

import kernel_core as kc

X = torch.ones(2, 8)


def never(x):
    pytest.fail("explain ran a kernel")


@pytest.fixture(autouse=True)
def _backends(add_backend):
    def assume(arch):
        if arch != "gen2":
            raise ValueError("only gen2 is known")
        return kc.Device("xpu", arch=arch)

    half = kc.Kernel("softmax", never, name="half", dtypes=[torch.half], priority=1)
    add_backend("acme", half, kc.Kernel("softmax", never, name="any"))
    add_backend("far", kc.Kernel("softmax", never), device_type="xpu", unavailable="no driver", assume_device=assume)


def test_it_lists_every_candidate_in_order_with_its_reason():
    why = kc.explain("softmax", X)
    reasons = {each.id: each.reason for each in why.candidates}
    assert (why.chosen.backend, why.chosen.name) == ("acme", "any")
    assert list(reasons)[:2] == ["acme/half", "acme/any"]
    assert reasons["acme/half"] == "x has dtype float32, and it takes float16"
    assert reasons["far"] == "serves xpu devices, not cpu"
    assert reasons["cpu_ref/torch"] is None


def test_text_and_json_say_the_same():
    why = kc.explain("softmax", X)
    lines, plain = str(why).splitlines(), json.loads(json.dumps(why.to_dict()))
    assert lines[0].startswith("softmax(x=float32[2, 8], dim=-1) on cpu")
    assert lines[2].split() == ["->", "acme/any", "chosen"]
    assert plain["chosen"]["name"] == "any"
    assert plain["arguments"]["x"]["shape"] == [2, 8]
    assert [each["reason"] for each in plain["candidates"]] == [each.reason for each in why.candidates]


def test_specs_stand_for_tensors():
    assert kc.explain("softmax", kc.TensorSpec((2, 8))).to_dict() == kc.explain("softmax", X).to_dict()
    real = kc.explain("quantized_linear", X, kc.quantize(X, 4))
    assert kc.explain("quantized_linear", X, kc.QuantizedSpec((2, 8), 4)).to_dict() == real.to_dict()


def test_the_error_of_a_call_holds_its_explanation():
    why = kc.explain("softmax", X, 0, backend="acme")
    assert why.chosen is None
    with pytest.raises(kc.NoKernelError) as caught:
        kc.ops.softmax(X, 0, backend="acme")
    assert str(why) in str(caught.value)


def test_it_answers_for_hardware_that_is_absent():
    assert kc.explain("softmax", X, assume="far:gen2").chosen.backend == "far"
    for assume, cause in (("far:gen9", "only gen2 is known"), ("fra:gen2", "Did you mean 'far'")):
        with pytest.raises(kc.BackendError, match=cause):
            kc.explain("softmax", X, assume=assume)
