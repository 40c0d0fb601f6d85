"""A kernelized model trains as the stock one does, through cpu_simd's backward kernels."""

from functools import partial

import pytest
import torch

import kernel_core as kc

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")

from .pairs import SETUPS, assert_near, batch, changes, gradients, pair, through_our_kernels  # noqa: E402

each_setup = pytest.mark.parametrize(("kind", "fused_loss"), SETUPS)
float_and_quantized = pytest.mark.parametrize(("kind", "fused_loss"), [("full", False), ("int4", True)])


@each_setup
def test_the_loss_and_the_gradients_are_the_stock_models(kind, fused_loss):
    stock, ours, ops, allowed = pair(kind, fused_loss=fused_loss, tie_word_embeddings=True)
    with through_our_kernels(ops):
        found = gradients(ours)
    assert_near(found, gradients(stock), allowed)


def test_so_they_are_with_a_window_and_soft_caps():
    caps = dict(attn_logit_softcapping=1.0, final_logit_softcapping=2.0, query_pre_attn_scalar=16)
    stock, ours, ops, allowed = pair("full", family="Gemma2", sliding_window=4, attn_implementation="eager", **caps)
    with through_our_kernels(ops):
        found = gradients(ours)
    assert_near(found, gradients(stock), allowed)


def test_so_they_are_with_layer_norms_and_biases():
    stock, ours, _, allowed = pair("full", family="GPTNeoX")
    with through_our_kernels({"layer_norm", "attention", "linear"}):
        found = gradients(ours)
    assert_near(found, gradients(stock), allowed)


@pytest.mark.parametrize("kind", ["lora", "int4"])
def test_a_layer_keeps_only_what_is_costly_to_compute_again(kind):
    def kept(layers, length):
        model = pair(kind, fused_loss=True, num_hidden_layers=layers).ours
        ids, storages = torch.arange(length)[None] % 100, []
        with torch.autograd.graph.saved_tensors_hooks(lambda each: storages.append(each.untyped_storage()), id):
            model(input_ids=ids, labels=ids)
        weights = {each.untyped_storage().data_ptr() for each in model.state_dict().values()}
        return sum({each.data_ptr(): each.nbytes() for each in storages if each.data_ptr() not in weights}.values())

    floats = dict(norms=2 * 64, q=64, k=32, v=32, attended=64, gate=96, up=96, adapters=7 * 4)
    assert kept(3, 32) - (short := kept(2, 32)) == 32 * 4 * sum(floats.values())
    assert kept(2, 320) <= 10 * short


@each_setup
def test_under_autocast(kind, fused_loss):
    stock, ours, ops, allowed = pair(kind, fused_loss=fused_loss)
    with through_our_kernels(ops - {"rope"}):  # the model's float32 tables widen q and k, which that op does not
        found = gradients(ours, torch.autocast("cpu", torch.bfloat16)(ours.__call__))
    assert {each.dtype for each in found.values()} == {torch.float32}
    assert_near(found, gradients(stock), allowed + 0.05)


@float_and_quantized
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_with_gradient_checkpointing(kind, fused_loss, reentrant):
    stock, ours, ops, allowed = pair(kind, fused_loss=fused_loss)
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    ours.enable_input_require_grads()
    with through_our_kernels(ops), kc.trace() as trace:
        found = gradients(ours)
    assert [each.calls for each in trace.records if each.op == "attention"] == [2 * ours.config.num_hidden_layers]
    assert_near(found, gradients(stock), allowed)


@float_and_quantized
def test_under_trainer_with_accumulation_over_unequal_batches(kind, fused_loss, tmp_path):
    """The stock model takes the four sequences at once, so a loss that missed `num_items_in_batch` would show."""
    stock, ours, ops, allowed = pair(kind, fused_loss=fused_loss)
    data = [{name: each[row] for name, each in batch().items()} for row in range(4)]
    losses = []

    def train(model, size):
        arguments = transformers.TrainingArguments(
            tmp_path, per_device_train_batch_size=size, gradient_accumulation_steps=4 // size, max_steps=2, optim="sgd",
            learning_rate=0.1, use_cpu=True, report_to=[], disable_tqdm=True, save_strategy="no",
        )  # fmt: skip
        losses.append(transformers.Trainer(model, arguments, train_dataset=data).train().training_loss)

    with through_our_kernels(ops):
        found = changes(ours, partial(train, ours, 1))
    assert_near(found, changes(stock, partial(train, stock, 4)), max(allowed, 1e-3))
    assert losses[0] == pytest.approx(losses[1], rel=allowed / 10)


@pytest.mark.slow
@float_and_quantized
def test_compiled(kind, fused_loss):
    torch.compiler.reset()
    stock, ours, ops, allowed = pair(kind, fused_loss=fused_loss, num_hidden_layers=1)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    with through_our_kernels(ops - {"rope", "attention", "linear_cross_entropy"}):  # the compiler takes these
        found = gradients(ours, compiled)
    assert_near(found, gradients(stock), allowed)
