"""A pickle names no private module, so that files can move without closing what users have stored."""

import io
import pickle

import pytest
import torch

import kernel_core as kc
from kernel_core import stored
from kernel_core.testing import check

PUBLIC = {"kernel_core", "kernel_core.ops", "kernel_core.hf_quantizer", "kernel_core.stored"}
SIZES = dict(vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=4)
IDS = torch.tensor([[5, 6, 7]])


def mine(x, weight, eps):
    return torch.nn.functional.rms_norm(x, x.shape[-1:], weight, eps)


REGISTRY = [kc.Kernel("rms_norm", mine, dtypes=[torch.float32])]


def modules_named_by(value):
    named = set()

    class Watcher(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(module)
            return super().find_class(module, name)

    Watcher(io.BytesIO(pickle.dumps(value))).load()
    return {each for each in named if each.startswith("kernel_core")}


OPTIONS = [{}, {"quantize": "int4"}, {"freeze": True}, {"kernel_registry": REGISTRY, "fused_loss": True}]


@pytest.mark.parametrize("options", OPTIONS, ids="".join)
@pytest.mark.parametrize("family", ["llama", "gemma2", "phi3", "gpt2"])
def test_a_kernelized_model(family, options, tmp_path):
    transformers = pytest.importorskip("transformers")
    kind = transformers.AutoModelForCausalLM
    config = transformers.AutoConfig.for_model(family, **SIZES, num_key_value_heads=2, pad_token_id=0, eos_token_id=2)
    model = kc.kernelize(kind.from_config(config).eval(), **options)
    cache = model.generate(IDS, max_new_tokens=2, return_dict_in_generate=True).past_key_values
    model.save_pretrained(tmp_path)
    for value in (model, kc.report(model)):
        assert set() < modules_named_by(value) <= PUBLIC
    assert modules_named_by([kind.from_pretrained(tmp_path), model.state_dict(), cache]) <= PUBLIC


def test_what_a_model_may_hold_and_what_a_function_returns(tmp_path, add_backend):
    plain = kc.kernelize(torch.nn.Sequential(torch.nn.RMSNorm(32), torch.nn.Linear(32, 32)), quantize="int8")
    with kc.trace() as trace:
        plain(torch.ones(32))
    trace.save(tmp_path / "profile.json")
    add_backend("acme", kc.Kernel("softmax", lambda x: x.exp(), dtypes=[torch.float32]))
    values = [
        trace.records,
        kc.backends(),
        kc.explain("softmax", torch.ones(2)),
        kc.tune(lambda: plain(torch.ones(32)), tmp_path / "tuned.json", progress=False),
        check("acme", quick=True, isolate=False),
        plain,
        plain[1].weight,
        kc.quantize(torch.ones(16, 32)),
        kc.freeze(kc.quantize(torch.ones(16, 32))),
        kc.kernelize(torch.nn.Linear(32, 32), quantize="int8", freeze=True),
        kc.use(kernels=REGISTRY, prefer={"softmax": "cpu_ref"}, profile=tmp_path / "profile.json"),
        kc.Module(plain).load_forward(REGISTRY),
        kc.ops.rms_norm,
        kc.get_kernel("rms_norm", "cpu_ref"),
        kc.TensorSpec((1, 2)),
        kc.ArgumentError("message"),
    ]
    for value in values:
        assert set() < modules_named_by(value) <= PUBLIC, value


def test_every_stored_name_has_a_home():
    pytest.importorskip("transformers")
    for name in " ".join(stored._HOMES.values()).split():
        assert callable(getattr(stored, name))
