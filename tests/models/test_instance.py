import copy
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kernel_core as kc

CLOSE = dict(rtol=1e-4, atol=1e-4)


def my_norm(x, weight, eps, *, offset=0.0):
    return nn.functional.rms_norm(x, x.shape[-1:], weight + offset, eps)


MINE = [kc.Kernel("rms_norm", my_norm, name="mine", differentiable=True)]


def attributes(model):
    return [set(vars(module)) for module in model.modules()]


def test_another_model_with_the_same_config_and_the_classes_are_untouched(build, ids, traced):
    model = build()
    other = type(model)(model.config).eval()
    classes = {type(module): dict(vars(type(module))) for module in model.modules()}
    config = model.config.to_dict()
    kc.kernelize(model, quantize="int8")
    assert traced(other.generate, ids, max_new_tokens=2)[1] == {}
    assert other.config.to_dict() == config
    assert other.config._attn_implementation == "sdpa"
    assert all(dict(vars(kind)) == held for kind, held in classes.items())
    assert type(model) is type(other)


def test_keys_ties_parameters_and_signatures_stay(build):
    model = build(tie_word_embeddings=True)
    before = model.state_dict(keep_vars=True), inspect.signature(model.model.forward), inspect.signature(model.generate)
    kc.kernelize(model)
    assert list(model.state_dict()) == list(before[0])
    assert all(tensor is before[0][key] for key, tensor in model.state_dict(keep_vars=True).items())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert (inspect.signature(model.model.forward), inspect.signature(model.generate)) == before[1:]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_copy_uses_its_own_weights_and_keeps_the_registry(family, duplicate, build, ids, ran):
    model, stock = kc.kernelize(build(family), kernel_registry=MINE), build(family)
    before = model(ids).logits
    twin = duplicate(model)
    for parameter in (*twin.parameters(), *stock.parameters()):
        parameter.mul_(0.5)
    assert_close(twin(ids).logits, stock(ids).logits, **CLOSE)
    assert torch.equal(twin.generate(ids, max_new_tokens=3), stock.generate(ids, max_new_tokens=3))
    assert torch.equal(model(ids).logits, before)
    assert "scope/mine" in ran(twin, ids)


@pytest.mark.parametrize("assign", [False, True])
def test_loaded_weights_are_used(assign, build, ids):
    model, other = kc.kernelize(build()), build()
    model(ids)
    for parameter in other.parameters():
        parameter.mul_(0.5)
    model.load_state_dict(other.state_dict(), assign=assign)
    assert_close(model(ids).logits, other(ids).logits, **CLOSE)


def test_a_model_on_the_meta_device_is_kernelized_before_its_weights_arrive(build, ids, blocks):
    stock = build()
    with torch.device("meta"):
        model = kc.kernelize(type(stock)(stock.config).eval())
    model.load_state_dict(stock.state_dict(), assign=True)
    model.model.rotary_emb.inv_freq = stock.model.rotary_emb.inv_freq
    assert_close(model(ids).logits, stock(ids).logits, **CLOSE)
    assert blocks.calls


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5"])
def test_training_gives_the_same_loss_and_gradients_dropout_included(family, build, ids):
    def step(model):
        torch.manual_seed(5)
        model.train().gradient_checkpointing_enable()
        with torch.enable_grad():
            loss = model(ids, labels=ids).loss
            loss.backward()
        return loss, {name: parameter.grad for name, parameter in model.named_parameters()}

    assert_close(step(kc.kernelize(build(family))), step(build(family)), rtol=1e-3, atol=1e-3)


def test_in_eval_mode_gradients_still_flow(build, ids):
    model = kc.kernelize(build())
    with torch.enable_grad():
        model(ids).logits.sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_after_train_and_eval_a_new_thread_generates_with_the_models_own_registry(build, ids, ran):
    model, other = kc.kernelize(build(), kernel_registry=MINE), kc.kernelize(build())
    model.train().eval()
    with ThreadPoolExecutor(2) as pool:
        mine, others = pool.map(lambda each: ran(each.generate, ids, max_new_tokens=3), (model, other))
    assert "scope/mine" in mine
    assert "scope/mine" not in others
    assert ran(model.model.norm, torch.ones(32)) == ["scope/mine"]


def test_threads_generate_with_one_model_at_once(build, batch):
    model = kc.kernelize(build())
    prompts = [batch["input_ids"][:1, start:] for start in range(4)]
    expected = [model.generate(each, max_new_tokens=10).tolist() for each in prompts]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda each: model.generate(each, max_new_tokens=10).tolist(), prompts)) == expected


def test_a_second_call_changes_nothing(build, ids, ran):
    model = kc.kernelize(build(), skip="lm_head", kernel_registry=MINE)
    report, kernels, logits = kc.report(model), ran(model, ids), model(ids).logits
    kc.kernelize(model)
    assert (kc.report(model), ran(model, ids)) == (report, kernels)
    assert torch.equal(model(ids).logits, logits)


def test_restore_leaves_no_trace(build, ids, traced):
    model = build()
    before, expected = attributes(model), model(ids).logits
    assert kc.restore(kc.kernelize(kc.kernelize(model), kernel_registry=MINE)) is model
    assert attributes(model) == before
    out, calls = traced(model, ids)
    assert torch.equal(out.logits, expected)
    assert not calls
    assert not kc.report(model).replaced


def test_kernelize_runs_no_hook_and_disturbs_no_scope_trace_or_random_state(build):
    model, seen = build("gpt2").train(), []
    for module in model.modules():
        module.register_forward_hook(lambda *args: seen.append(args))
    expected, state = kc.report(kc.kernelize(build("gpt2").train())), torch.get_rng_state()
    wrong = kc.Kernel("layer_norm", lambda x, weight, bias, eps: x)
    with kc.use(kernels=wrong, strict=True), kc.trace() as trace, torch.inference_mode(), torch.autocast("cpu"):
        kc.kernelize(model)
    assert (seen, trace.records, kc.report(model)) == ([], [], expected)
    assert torch.equal(torch.get_rng_state(), state)
    assert model.training


def test_a_saved_model_loads_as_an_ordinary_one(build, ids, tmp_path, traced):
    model = build(tie_word_embeddings=True)
    expected = model(ids).logits
    model.save_pretrained(tmp_path / "before")
    kc.kernelize(model).save_pretrained(tmp_path / "after")
    for file in (tmp_path / "before").iterdir():
        assert (tmp_path / "after" / file.name).read_bytes() == file.read_bytes()
    out, calls = traced(type(model).from_pretrained(tmp_path / "after"), ids)
    assert_close(out.logits, expected)
    assert not calls


def test_a_kernelized_model_compiles_and_exports_whole(build, ids):
    model = build(num_hidden_layers=1, use_cache=False)
    expected = model(ids).logits
    kc.kernelize(model, kernel_registry=MINE)
    assert_close(torch.compile(model, fullgraph=True, backend="eager")(ids).logits, expected, **CLOSE)
    assert_close(torch.export.export(model, (ids,)).module()(ids).logits, expected, **CLOSE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(quantize="int3"), "'quantize': got str 'int3', expected 'int8', 'int4' or None"),
        (dict(quantize=8), "'quantize': got int 8"),
        (dict(skip=["lm_haed"]), "'lm_haed' matches no module of the model. Did you mean 'lm_head'"),
        (dict(skip=[3]), "'skip': got int 3"),
        (dict(skip=nn.Conv2d), "Conv2d'> matches no module"),
        (dict(kernel_registry=[my_norm]), "'kernel_registry': got a function"),
    ],
)
def test_a_bad_argument_is_named_and_changes_nothing(options, message, build):
    model = build()
    before = attributes(model)
    with pytest.raises(kc.ArgumentError, match=message):
        kc.kernelize(model, **options)
    assert attributes(model) == before


@pytest.mark.parametrize("name", ["kernelize", "report", "restore"])
def test_anything_but_a_module_is_refused(name):
    with pytest.raises(kc.ArgumentError, match=f"{name}: argument 'model': got str 'gpt2', expected a torch.nn.Module"):
        getattr(kc, name)("gpt2")


def test_importing_loads_no_model_code_and_a_plain_module_needs_no_transformers(run_python):
    run_python("""
        import sys, torch, kernel_core as kc
        assert "kernel_core._models" not in sys.modules and "kernelize" in dir(kc)
        model = kc.kernelize(torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.LayerNorm(32)), quantize="int4")
        model(torch.ones(32))
        assert len(kc.report(model).replaced) == 2 and "transformers" not in sys.modules
    """)


def test_a_replica_for_data_parallel_runs_its_own_weights(build, ids):
    def halved_replica(module):
        """As torch.nn.parallel.replicate, which needs GPUs, builds one."""
        replica = module._replicate_for_data_parallel()
        for name, child in module.named_children():
            setattr(replica, name, halved_replica(child))
        for name, parameter in module._parameters.items():
            setattr(replica, name, None if parameter is None else parameter / 2)
        return replica

    model = copy.deepcopy(kc.kernelize(build()))
    assert_close(halved_replica(model)(ids).logits, halved_replica(build())(ids).logits, **CLOSE)
