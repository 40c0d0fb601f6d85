"""`fused_loss=True`: the model's own loss and gradients, and logits for whoever asks."""

import copy
import gc
import io
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import kernel_core as kc

IDS = torch.randint(3, 50, (2, 6), generator=torch.Generator().manual_seed(0))
LABELS = IDS.masked_fill(IDS % 4 == 0, -100)


@pytest.fixture(autouse=True)
def _with_gradients(_small_models_on_one_thread):
    with torch.enable_grad():
        yield


def flat_loss(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.reshape(-1), **options)


class Plain(nn.Module):
    def __init__(self, loss=flat_loss):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head, self.loss = nn.Embedding(50, 32), nn.Linear(32, 50), loss

    def forward(self, ids, labels=None):
        logits = self.head(self.embed(ids))
        return None if labels is None else self.loss(logits, labels), logits


def pair(model, **options):
    """The model with a fused loss, and one that differs only in that."""
    twin = copy.deepcopy(model)
    return kc.kernelize(model, fused_loss=True, **options), kc.kernelize(twin, **options) if options else twin


def told(model):
    report = kc.report(model)
    return next(each.detail for each in (*report.replaced, *report.left) if each.kind == "loss")


FUSED = "the last loss was fused as linear_cross_entropy"


def assert_same_step(model, twin, step=lambda model: model(IDS, labels=LABELS)[0], **tolerance):
    found = []
    for each in (model, twin):
        each.zero_grad()
        torch.manual_seed(0)
        loss = step(each)
        loss.sum().backward()
        found.append([loss, *(parameter.grad for parameter in each.parameters())])
    assert_close(*found, **{"rtol": 1e-4, "atol": 2e-5} | tolerance)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "t5", "bert"])
def test_a_model_has_its_own_loss_and_gradients(build, family):
    model, twin = pair(build(family, **dict(final_logit_softcapping=2.0) if family == "gemma2" else {}).train())
    assert_same_step(model, twin)
    assert told(model) == FUSED


@pytest.mark.parametrize(
    "options",
    [dict(num_items_in_batch=torch.tensor(29)), dict(shift_labels=LABELS.flip(1)), dict(ignore_index=int(IDS[0, 3]))],
    ids=lambda options: next(iter(options)),
)
def test_the_options_of_transformers_loss_hold(build, options):
    model, twin = pair(build(tie_word_embeddings=True))
    assert_same_step(model, twin, lambda model: model(IDS, labels=IDS, **options).loss)
    assert told(model) == FUSED


class Halved(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, grad: grad / 2)


class HalvedInPlace(Halved):
    forward = staticmethod(lambda ctx, x: ctx.mark_dirty(x) or x)


def hooked(logits, labels):
    logits.register_hook(lambda grad: grad * 3)
    return flat_loss(logits, labels)


def node_hooked(logits, labels):
    logits = logits * 1.5
    if logits.grad_fn:
        logits.grad_fn.register_prehook(lambda grads: (grads[0] * 3,))
    return flat_loss(logits, labels)


def written(logits, labels):
    before, view = logits * 2, logits[:, :3]
    logits.mul_(3)
    return flat_loss(before, labels) + flat_loss(view, labels[:, :3]) + flat_loss(logits, labels)


FOLLOWED = {
    "shifted": lambda z, y: flat_loss(z[..., :-1, :].contiguous().float(), y[:, 1:]),
    "one sequence": lambda z, y: F.cross_entropy(z[1, ::2], y[1, ::2], reduction="none"),
    "scaled": lambda z, y: flat_loss(z / 3 * 2, y, reduction="sum"),
    "capped unevenly": lambda z, y: flat_loss(3 * torch.tanh((z * 2 + torch.arange(50.0)[None] / 50) / 1.5), y),
    "by a module, twice": lambda z, y: sum(nn.CrossEntropyLoss()(z[each], y[each]) for each in range(2)),
}
COMPUTED = {
    "label_smoothing": lambda z, y: flat_loss(z, y, label_smoothing=0.1),
    "given weight": lambda z, y: flat_loss(z, y, weight=torch.arange(50.0)),
    "not one class": lambda z, y: F.cross_entropy(z[0], torch.full((6, 50), 0.02)),
    "transpose": lambda z, y: F.cross_entropy(z.transpose(1, 2), y),
    "but the logits were computed for logsumexp": lambda z, y: flat_loss(z, y) + z.logsumexp(-1).square().mean(),
    "for slice": lambda z, y: flat_loss(z[..., :49], y.clamp(max=48)),
    "for view": lambda z, y: F.cross_entropy(z.view(-1, 100), y[0]),
    "for mul": lambda z, y: flat_loss(z * -1, y),
    "for tanh": lambda z, y: flat_loss(z.tanh().tanh(), y),
    "for add": lambda z, y: flat_loss(z.tanh() + torch.arange(50.0), y),
    "computed for mul": written,
    "the gradient of the logits": hooked,
    "asked for the gradient": node_hooked,
    "not fused, since the logits were": lambda z, y: flat_loss(Halved.apply(z), y),
    "not fused, since": lambda z, y: flat_loss(HalvedInPlace.apply(z * 2) * 2, y),
    "not fused, since the logits": lambda z, y: flat_loss(z.detach(), y) + z.mean(),
    "not fused": lambda z, y: flat_loss(z.bfloat16().float(), y),
    "was not fused": lambda z, y: flat_loss((z * 2).detach_().requires_grad_(), y),
    "in a checkpoint": lambda z, y: checkpoint(flat_loss, z, y, use_reentrant=False),
}


@pytest.mark.parametrize("name", [*FOLLOWED, *COMPUTED])
def test_any_loss_is_the_models_own_and_the_report_says_how(name):
    model, twin = pair(Plain((FOLLOWED | COMPUTED)[name]))
    assert_same_step(model, twin)
    assert told(model) == FUSED if name in FOLLOWED else name in told(model)


def test_the_caller_gets_logits_once_with_their_gradients(traced):
    model, twin = pair(Plain())

    def step(model):
        loss, logits = model(IDS, LABELS)
        with torch.no_grad(), torch.autocast("cpu"):
            logits.argmax(-1)
        return loss + logits.square().mean() + logits[0].sum()

    assert_same_step(model, twin, step)
    (_, logits), calls = traced(model, IDS, LABELS)
    assert calls == {"linear_cross_entropy": 1}
    model(IDS, LABELS)[1].backward(torch.ones(2, 6, 50))
    assert traced(lambda: (logits + logits).sum().backward())[1] == {"linear": 1}


def test_second_derivatives_hold_through_the_loss_and_the_logits():
    def step(model):
        loss, logits = model(IDS, LABELS)
        grads = torch.autograd.grad(loss + logits.square().mean(), list(model.parameters()), create_graph=True)
        return sum(each.square().sum() for each in grads)

    assert_same_step(*pair(Plain()), step)


def saved(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_logits_read_as_any_tensor_does(mode):
    model, twin = pair(Plain(FOLLOWED["shifted"]))
    readers = [
        lambda z: z.numpy(), lambda z: z.tolist(), copy.deepcopy, saved, torch.from_dlpack, lambda z: z.double()[0],
        lambda z: torch.cat([z, z]), lambda z: z.add_(1).mT, lambda z: z.data, lambda z: float(z[0, 0, 0]),
        lambda z: z.unsqueeze_(0).transpose_(1, 2),
        lambda z: z.reshape(-1), lambda z: len(repr(z)), lambda z: kc.ops.softmax(z), lambda z: z.to("cpu", copy=True),
    ]  # fmt: skip
    for read in readers:
        with mode():
            assert_close(read(model(IDS, LABELS)[1]), read(twin(IDS)[1]))
    with mode():
        loss, logits = model(IDS, LABELS)
    assert told(model) == FUSED
    assert_close((loss, logits[0]), (twin(IDS, LABELS)[0], twin(IDS)[1][0]))
    with torch.inference_mode():
        assert_close(model(IDS, LABELS)[0], loss)


@pytest.mark.parametrize("how", ["step", "fused step", "data", "reordered"])
def test_logits_are_never_computed_from_a_changed_weight(how):
    model, twin = pair(Plain())
    (loss, late), early = model(IDS, LABELS), model(IDS, LABELS)[1].detach()
    loss.backward()
    if how == "data":
        model.head.weight.data[7, 3] += 1e-3
    elif how == "reordered":
        model.head.weight.detach().copy_(model.head.weight.flip(1).detach())
    else:
        torch.optim.AdamW(model.parameters(), fused=how == "fused step").step()
    assert_close(early, twin(IDS)[1])
    with pytest.raises(RuntimeError, match=r"fused_loss=True.*weight has changed"):
        late.sum()


@pytest.mark.parametrize("rows", [slice(None), slice(7, 8)])
@pytest.mark.parametrize("change", [torch.neg, lambda values: values / 2, lambda values: values.roll(1, 1)])
def test_a_change_that_leaves_the_sum_of_a_rows_bits_is_noticed(change, rows):
    model = Plain()
    model.embed, model.head = nn.Embedding(50, 512), nn.Linear(512, 50)
    _, logits = kc.kernelize(model, fused_loss=True)(IDS, LABELS)
    model.head.weight.data[rows] = change(model.head.weight.data[rows])
    with pytest.raises(RuntimeError, match="weight has changed"):
        logits.sum()


def test_detached_logits_outlive_a_step_also_where_activations_are_offloaded():
    model, twin = pair(Plain())
    with torch.autograd.graph.save_on_cpu():
        loss, logits = model(IDS, LABELS)
        kept = logits.detach()
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    assert_close(kept, twin(IDS)[1])


def test_the_data_of_the_logits_can_be_assigned_but_they_are_nobodys_data():
    def rounded(logits, labels):
        logits.data = logits.data.round()
        return flat_loss(logits, labels)

    assert_same_step(*pair(Plain(rounded)))
    with pytest.raises(RuntimeError, match=r"fused_loss=True.*Use their \.data"):
        torch.ones(1).data = pair(Plain())[0](IDS, LABELS)[1]


def test_a_head_that_is_thawed_after_the_call_gets_no_gradient_from_it():
    def step(model):
        model.head.requires_grad_(False)
        loss, logits = model(IDS, LABELS)
        model.head.requires_grad_(True)
        return loss + logits.square().mean()

    assert_same_step(*pair(Plain()), step)


def test_logits_outlive_a_step_that_leaves_the_heads_weight():
    model, twin = pair(Plain())
    model.head.weight.requires_grad_(False)
    loss, logits = model(IDS, LABELS)
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    assert_close(logits, twin(IDS)[1])


def test_late_logits_run_in_the_scope_of_the_call(add_backend):
    add_backend("ones", kc.Kernel("linear", lambda x, weight, bias: x.new_ones(*x.shape[:-1], 50)), priority=-5)
    model = kc.kernelize(Plain(), fused_loss=True)
    with torch.no_grad(), kc.use(prefer="ones"):
        logits = model(IDS, LABELS)[1]
    assert logits.eq(1).all()


@pytest.mark.parametrize("options", [dict(quantize="int8"), dict(quantize="int4", freeze=True), dict(freeze=True)])
def test_packed_heads_are_fused(options):
    model, twin = pair(Plain(), **options)
    with kc.use(only="cpu_ref"):  # which rounds no input
        assert_same_step(model, twin)
        assert told(model) == FUSED
        assert_same_step(model, twin, lambda model: model(IDS, LABELS)[1].square())


def test_a_skipped_head_stays_float_and_is_fused():
    model, twin = pair(Plain(), quantize="int8", skip="head")
    assert_same_step(model, twin)
    assert told(model) == FUSED


@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_keeps_its_dtypes(autocast):
    model, twin = pair(Plain() if autocast else Plain().bfloat16())
    with torch.autocast("cpu", enabled=autocast):
        assert_same_step(model, twin, rtol=2e-2, atol=5e-3)
        logits, expected = model(IDS, LABELS)[1], twin(IDS)[1]
    wide = logits.float()  # as Accelerate does to every output
    assert told(model) == FUSED
    assert_close(logits, expected)
    assert_close(wide, logits.float(), rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_hold_around_the_model_and_around_its_head(reentrant):
    class Checkpointed(Plain):
        def forward(self, ids, labels):
            return [flat_loss(checkpoint(self.head, self.embed(ids), use_reentrant=reentrant), labels)]

    assert_same_step(*pair(Checkpointed()))
    model, twin = pair(Plain())
    one = torch.ones((), requires_grad=True)
    assert_same_step(model, twin, lambda it: checkpoint(lambda s: it(IDS, LABELS)[0] * s, one, use_reentrant=reentrant))
    assert told(model) == FUSED


def test_hooks_on_the_head_see_ordinary_logits():
    model, twin = pair(Plain())
    for each in (model, twin):
        each.head.register_forward_hook(lambda module, args, out: out.flip(-1) if type(out) is torch.Tensor else 1 / 0)
    assert_same_step(model, twin)
    assert "the head has hooks" in told(model)


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("on_head", [False, True])
def test_peft_wrappers_hold_before_and_after(build, first, on_head):
    peft = pytest.importorskip("peft")

    def wrapped(model):
        torch.manual_seed(0)
        config = dict(target_modules=["v_proj", *["lm_head"] * on_head], init_lora_weights=False, task_type="CAUSAL_LM")
        return peft.get_peft_model(model, peft.LoraConfig(**config))

    model = (
        wrapped(kc.kernelize(build(), fused_loss=True)) if first else kc.kernelize(wrapped(build()), fused_loss=True)
    )
    assert_same_step(model, wrapped(build()))
    assert (told(model) == FUSED) != on_head


def test_the_copy_of_the_head_that_peft_trains_is_fused(build):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["v_proj"], modules_to_save=["lm_head"], task_type="CAUSAL_LM")
    model, twin = pair(peft.get_peft_model(build(), config))
    assert_same_step(model, twin)
    assert told(model) == FUSED


def test_calls_without_labels_are_untouched_also_in_other_threads_and_after_an_error():
    def loss(logits, labels):
        with ThreadPoolExecutor(1) as pool:
            assert type(pool.submit(model, IDS).result()[1]) is torch.Tensor
        return flat_loss(logits, labels)

    model = kc.kernelize(Plain(loss), fused_loss=True)
    with pytest.raises(IndexError, match="out of bounds"):
        model(IDS, IDS + 50)
    assert type(model(IDS)[1]) is type(model.head(torch.ones(32))) is torch.Tensor


def test_outputs_are_freed_without_the_collector():
    model = kc.kernelize(Plain(), fused_loss=True)
    gc.disable()
    try:
        loss, logits = model(IDS, LABELS)
        held = [weakref.ref(each) for each in (logits._source, logits._computed("a test"))]
        del loss, logits
        assert not any(each() is not None for each in held)
    finally:
        gc.enable()


def test_a_loss_that_is_kept_lets_go_of_the_heads_operands_with_its_graph():
    model, twin = pair(Plain(COMPUTED["label_smoothing"]))

    def twice(model):
        loss = model(IDS, LABELS)[0]
        loss.backward(retain_graph=True)
        return loss

    assert_same_step(model, twin, twice)
    loss, logits = model(IDS, LABELS)
    loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        logits.sum().backward()
    held = weakref.ref(logits._source.head)
    del logits
    gc.collect()  # the error's traceback
    assert held() is None


def test_the_option_lasts_through_copies_and_calls_until_it_is_turned_off(traced):
    def is_fused(model):
        return "linear_cross_entropy" in traced(model, IDS, LABELS)[1]

    model = kc.kernelize(Plain(), fused_loss=True)
    assert "when it is called with labels" in told(model)
    assert all(map(is_fused, [model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), kc.kernelize(model)]))
    assert not is_fused(kc.kernelize(copy.deepcopy(model), fused_loss=False))
    assert not is_fused(kc.restore(model))
    assert "forward" not in vars(model)
    assert not is_fused(kc.kernelize(model))


def test_a_fused_module_stays_fused_when_what_holds_it_is_kernelized(build, traced):
    for neighbours in ([], [build()]):
        model = kc.kernelize(Plain(), fused_loss=True)
        outer = nn.ModuleDict({str(index): each for index, each in enumerate([model, *neighbours])})
        for _ in range(2):
            kc.kernelize(outer)
            assert "linear_cross_entropy" in traced(model, IDS, LABELS)[1]
        assert_same_step(model, Plain())


def test_a_model_without_a_head_is_refused(build):
    for model in (build("vit"), build().model, nn.Sequential(nn.Linear(4, 4))):
        with pytest.raises(kc.ArgumentError, match="has no head"):
            kc.kernelize(model, fused_loss=True)
        assert not kc.report(model).replaced
    with pytest.raises(kc.ArgumentError, match=r"fused_loss.*True or False"):
        kc.kernelize(Plain(), fused_loss="yes")


@pytest.mark.slow
@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_model_is_fused_where_its_graph_may_break(fullgraph):
    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    graphs, (model, twin) = [], pair(Plain())
    compiled = torch.compile(model, fullgraph=fullgraph, backend=backend)
    assert_same_step(compiled, twin)
    assert "fullgraph=True" in told(model) if fullgraph else told(model) == FUSED
    assert any("embedding" in each.code for each in graphs)
    count = len(graphs)
    assert_same_step(compiled, twin, lambda model: model(IDS, labels=LABELS)[1].square().mean())
    assert len(graphs) == count
    assert type(compiled(IDS)[1]) is torch.Tensor


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize("options", [dict(bf16=True), dict(label_smoothing_factor=0.1)], ids=["bf16", "smoothing"])
def test_trainer_trains_and_evaluates(build, options, tmp_path):
    pytest.importorskip("accelerate")
    transformers = pytest.importorskip("transformers")
    data = [dict(input_ids=ids, labels=labels) for ids, labels in zip(IDS, LABELS, strict=True)]
    settings = dict(max_steps=2, use_cpu=True, report_to=[], save_strategy="no", disable_tqdm=True, **options)
    found = []
    for model in (models := pair(build())):
        trainer = transformers.Trainer(
            model,
            transformers.TrainingArguments(tmp_path, **settings),
            train_dataset=data,
            compute_metrics=lambda out: dict(size=float(abs(out.predictions).mean())),
        )
        loss = trainer.train().training_loss
        if "bf16" in options and model is models[0]:
            assert told(trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)) == FUSED
        metrics = trainer.evaluate(data)
        found.append([loss, metrics["eval_loss"], metrics["eval_size"]])
    assert_close(*found, rtol=1e-2 if "bf16" in options else 1e-5, atol=0)


@pytest.fixture
def _process_group():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.slow
@pytest.mark.usefixtures("_process_group")
@pytest.mark.parametrize("option", ["find_unused_parameters", "static_graph"])
def test_ddp_walks_the_outputs_without_computing_them(option):
    class Capped(Plain):
        def forward(self, ids, labels):
            logits = self.head(self.embed(ids)).tanh() * 2
            return flat_loss(logits, labels), logits

    model, twin = pair(Capped())
    wrapped = nn.parallel.DistributedDataParallel(model, **{option: True})
    for _ in range(2):
        assert_same_step(wrapped, twin)
        assert told(model) == FUSED
    assert_same_step(wrapped, twin, lambda model: sum(each.square().mean() for each in model(IDS, LABELS)))


@pytest.mark.slow
@pytest.mark.usefixtures("_process_group")
@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")
@pytest.mark.parametrize("head_too", [False, True])
def test_logits_outlive_the_weight_that_fsdp_frees(head_too):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, twin = pair(Plain())
    for module in [model.head] * head_too + [model]:
        fully_shard(module, mesh=init_device_mesh("cpu", (1,)), reshard_after_forward=True)
    for each in (model, twin):
        loss, logits = each(IDS, LABELS)
        assert each is twin or (told(model) == FUSED) != head_too
        (loss + logits.square().mean()).backward()
    assert_close([each.grad.full_tensor() for each in model.parameters()], [each.grad for each in twin.parameters()])
