"""A quantized layer's `weight`, used as torch users use a parameter."""

import copy
import io
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close

import kernel_core as kc

X = torch.randn(3, 40, generator=torch.Generator().manual_seed(2))
NEW = torch.randn(50, 40, generator=torch.Generator().manual_seed(3))


def pair(bits=8, dtype=torch.float32):
    """A quantized layer, and a float one whose weight is what the codes stand for."""
    torch.manual_seed(0)
    twin = nn.Linear(40, 50, dtype=dtype).requires_grad_(False)
    layer = kc.kernelize(copy.deepcopy(twin), quantize=f"int{bits}")
    twin.weight.copy_(kc.quantize(twin.weight, bits).dequantize(dtype))
    return layer, twin


def is_quantized(layer):
    return "weight_codes" in layer.state_dict()


def exactly(fn, *args):
    with kc.use(only="cpu_ref"):  # which rounds no input
        return fn(*args)


def test_it_is_a_frozen_parameter_with_the_float_ones_metadata():
    layer, twin = pair(4, torch.bfloat16)
    assert isinstance(layer.weight, nn.Parameter)
    assert not layer.weight.requires_grad
    assert dict(layer.named_parameters()).keys() == {"weight", "bias"}
    for name in ("shape", "dtype", "device", "ndim"):
        assert getattr(layer.weight, name) == getattr(twin.weight, name)


READS = {
    "float": lambda w: w.float(),
    "half": lambda w: w.half(),
    "to": lambda w: w.to(torch.float64),
    "type": lambda w: w.type(torch.float32),
    "cpu": lambda w: w.cpu(),
    "clone": lambda w: w.clone(),
    "detach": lambda w: w.detach(),
    "data": lambda w: w.data,
    "contiguous": lambda w: w.T.contiguous(),
    "slice": lambda w: w[3:9, ::2],
    "rows": lambda w: w[torch.tensor([4, 1])],
    "mask": lambda w: w[w > 0],
    "reshape": lambda w: w.reshape(10, 5, 40).permute(2, 0, 1),
    "chunk": lambda w: w.chunk(2)[1],
    "cat": lambda w: torch.cat([w, w]),
    "bits": lambda w: w.view(torch.int16),
    "norm": lambda w: torch.linalg.norm(w.float(), dim=1),
    "einsum": lambda w: torch.einsum("oi,bi->bo", w, X.to(w.dtype)),
    "linear of a view": lambda w: nn.functional.linear(X.to(w.dtype), w[10:20]),
    "zeros_like": lambda w: torch.zeros_like(w),
    "new_ones": lambda w: w.new_ones(2),
    "item": lambda w: torch.tensor(w[2, 3].item()),
    "tolist": lambda w: torch.tensor(w.tolist()),
    "iteration": lambda w: torch.stack(list(w)),
    "numpy": lambda w: torch.tensor(np.array(w.float().numpy())),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "parameter": lambda w: nn.Parameter(w.data),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_reading_gives_the_values_and_changes_nothing(read, mode):
    layer, twin = pair(4, torch.bfloat16)
    before = layer(X.bfloat16())
    with mode():
        ours, theirs = read(layer.weight), read(twin.weight)
        assert ours.dtype == theirs.dtype
        assert torch.equal(ours, theirs)
    assert is_quantized(layer)
    assert layer.weight.dtype == torch.bfloat16
    assert torch.equal(layer(X.bfloat16()), before)


@pytest.mark.parametrize("read", [torch.Tensor.clone, torch.Tensor.double, lambda w: w + 0, copy.deepcopy])
@pytest.mark.filterwarnings("ignore:a quantized weight was written to")
def test_a_write_to_a_copy_leaves_the_layer(read):
    layer, twin = pair()
    read(layer.weight).zero_()
    assert is_quantized(layer)
    assert torch.equal(layer.weight, twin.weight)


def seeded(fn):
    return lambda layer: fn(layer.weight, generator=torch.Generator().manual_seed(0))


def add_in_place(layer):
    layer.weight += 1e-5  # far below a step of the codes


def scale_data(layer):
    layer.weight.data *= 2


def write_through_an_old_view(layer):
    view = layer.weight.T[5:]
    layer.weight.mul_(2)
    view[0].fill_(3)


WRITES = {
    "data =": lambda layer: setattr(layer.weight, "data", NEW.clone()),
    "data = a transpose": lambda layer: setattr(layer.weight, "data", NEW.T.contiguous().T),
    "data *=": scale_data,
    "+=": add_in_place,
    "slice.zero_": lambda layer: layer.weight[:].zero_(),
    "data.copy_": lambda layer: layer.weight.data.copy_(NEW),
    "detach.mul_": lambda layer: layer.weight.detach().mul_(3),
    "setitem": lambda layer: layer.weight.__setitem__((3, slice(4)), 7.0),
    "mask": lambda layer: layer.weight.__setitem__(layer.weight < 0, 0),
    "T": lambda layer: layer.weight.T[2].add_(1),
    "view": lambda layer: layer.weight.view(-1)[::7].neg_(),
    "reshape": lambda layer: layer.weight.reshape(10, -1)[1].zero_(),
    "chunk": lambda layer: layer.weight.chunk(2)[1].zero_(),
    "unbind": lambda layer: layer.weight.unbind(1)[4].zero_(),
    "diagonal": lambda layer: layer.weight.diagonal().fill_(1),
    "as_strided": lambda layer: layer.weight.as_strided((4, 4), (41, 1), 3).zero_(),
    "bits": lambda layer: layer.weight.view(torch.int32).bitwise_and_(0x7FFFFFFF),
    "float, in float32": lambda layer: layer.weight.float().mul_(2),
    "contiguous": lambda layer: layer.weight.contiguous().mul_(2),
    "an old view": write_through_an_old_view,
    "out=": lambda layer: torch.add(NEW, 1, out=layer.weight.data),
    "addmm_": lambda layer: layer.weight.addmm_(NEW[:, :2], NEW[:2]),
    "index_fill_": lambda layer: layer.weight.index_fill_(0, torch.tensor([1]), 2),
    "foreach": lambda layer: torch._foreach_mul_([layer.weight, layer.bias], 2),
    "init.normal_": seeded(nn.init.normal_),
    "init.orthogonal_": seeded(nn.init.orthogonal_),
    "init.eye_": lambda layer: nn.init.eye_(layer.weight),
    "parameters()": lambda layer: [each.clamp_(-0.05, 0.05) for each in layer.parameters()],
    "keep_vars": lambda layer: layer.state_dict(keep_vars=True)["weight"].zero_(),
    "vector_to_parameters": lambda layer: nn.utils.vector_to_parameters(
        torch.linspace(-1, 1, 2050), layer.parameters()
    ),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_takes_effect_exactly_and_says_that_the_weight_is_float(write, mode):
    layer, twin = pair(4)
    with mode():
        write(twin)
        with pytest.warns(UserWarning, match="a quantized weight was written to"):
            write(layer)
    assert torch.equal(layer.weight, twin.weight)
    assert_close(layer(X), twin(X))
    assert_close(layer.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert "float since its weight was written to" in str(kc.report(layer))
    assert is_quantized(kc.kernelize(layer, quantize="int4"))


REFUSED = {
    "t_": lambda w: w.t_(),
    "unsqueeze_": lambda w: w.unsqueeze_(0),
    "resize_": lambda w: w.resize_(2, 2),
    "set_": lambda w: w.set_(NEW),
    "apply_": lambda w: w.apply_(abs),
    "numpy": lambda w: w.numpy().__setitem__(0, 1),
    "numpy.fill": lambda w: w.detach().numpy()[3:].fill(0),
    "numpy +=": lambda w: w.data.numpy().__iadd__(1),
    "dlpack": torch.from_dlpack,
    "storage": lambda w: w.storage().fill_(0),
}


@pytest.mark.parametrize("write", REFUSED.values(), ids=REFUSED)
def test_a_write_that_cannot_take_effect_names_quantization_and_leaves_the_layer(write):
    layer, _ = pair()
    before = layer(X)
    with pytest.raises((RuntimeError, ValueError), match="quantized weight"):
        write(layer.weight)
    assert is_quantized(layer)
    assert torch.equal(layer(X), before)


def test_a_write_that_fails_or_changes_nothing_keeps_the_codes():
    layer, twin = pair()
    with warnings.catch_warnings(action="error"):
        with pytest.raises(RuntimeError, match="size"):
            layer.weight.copy_(NEW.T)
        layer.weight.mul_(1)
        layer.weight.copy_(pair()[0].weight)
        layer.weight.data = layer.weight.data.to(torch.float64).float()
    assert is_quantized(layer)
    assert torch.equal(layer.weight, twin.weight)


def test_a_new_parameter_takes_the_quantized_ones_place():
    layer, twin = pair()
    layer.weight = twin.weight = nn.Parameter(NEW)
    assert_close(layer(X), twin(X))
    assert_close(layer.state_dict(), twin.state_dict())


@pytest.mark.filterwarnings("ignore:a quantized weight was written to")
def test_a_write_reaches_every_tied_layer_and_the_fast_route(build, ids):
    model = kc.kernelize(build(tie_word_embeddings=True), quantize="int8")
    model.generate(ids, max_new_tokens=2)
    model.lm_head.weight[ids[0, -1]] *= -1
    model.model.layers[0].mlp.down_proj.weight.data.mul_(0.5)
    model.model.layers[1].self_attn.k_proj.weight.data = torch.ones(16, 32)
    stock = build(tie_word_embeddings=True)
    for name, parameter in model.named_parameters():
        stock.get_parameter(name).copy_(parameter)
    assert_close(exactly(model, ids).logits, stock(ids).logits, rtol=2e-4, atol=2e-4)
    assert torch.equal(exactly(lambda: model.generate(ids, max_new_tokens=4)), stock.generate(ids, max_new_tokens=4))


def test_a_weight_that_is_set_to_learn_learns_as_a_float_one():
    layer, twin = pair(4)
    with pytest.warns(UserWarning, match="is to learn"):
        layer.requires_grad_()
    twin.requires_grad_()
    for each in (layer, twin):
        optimizer = torch.optim.AdamW(each.parameters(), lr=1e-2)
        for _ in range(3):
            with torch.enable_grad():
                each(X).square().mean().backward()
            nn.utils.clip_grad_norm_(each.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
    assert_close(layer.state_dict(), twin.state_dict())
    assert_close(layer(X), twin(X))


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        lambda layer: prune.remove(prune.l1_unstructured(layer, "weight", 0.5), "weight"),
        lambda layer: parametrize.register_parametrization(layer, "weight", Doubled()),
        nn.utils.parametrizations.weight_norm,
    ],
    ids=["prune", "prune.remove", "parametrize", "weight_norm"],
)
@pytest.mark.filterwarnings("ignore:a quantized weight was written to")
def test_torchs_own_utilities_take_effect_and_their_result_loads_again(change):
    layer, twin = pair()
    change(twin)
    change(layer)
    assert_close(exactly(layer, X), twin(X))
    again = change(pair()[0])
    again.load_state_dict(layer.state_dict())
    assert_close(exactly(again, X), twin(X))


class Rescaling(nn.Module):
    """As RWKV divides its weights on the first call, and as others split or normalize theirs on every call."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.rescaled = nn.Linear(40, 64), nn.Linear(64, 8), False

    def forward(self, x):
        if not self.rescaled:
            self.first.weight.div_(4)
            self.rescaled = True
        heads = self.second.weight.view(2, 4, 64)
        return torch.einsum("bi,hoi->bho", self.first(x), nn.functional.normalize(heads, dim=-1))


@pytest.mark.filterwarnings("ignore:a quantized weight was written to")
def test_a_model_whose_code_rescales_and_reshapes_its_weights_runs():
    model, expected = kc.kernelize(Rescaling(), quantize="int8"), Rescaling()(X)
    for _ in range(2):
        assert_close(model(X), expected, rtol=0, atol=0.01)
    assert is_quantized(model.second)


def test_a_worker_sees_weights_that_are_loaded_into_shared_memory(run_python):
    run_python("""
        import pytest, torch, kernel_core as kc
        torch.set_grad_enabled(False)
        model, new = (kc.kernelize(torch.nn.Linear(64, 32), quantize="int4") for _ in range(2))
        x, floats = torch.randn(2, 64), torch.nn.Linear(64, 32)
        ours, theirs = torch.multiprocessing.Pipe()

        def serve():
            while theirs.recv():
                theirs.send(model(x).tolist())

        def served():
            ours.send(True)
            assert ours.poll(100)
            return torch.tensor(ours.recv())

        model.share_memory()
        torch.multiprocessing.get_context("fork").Process(target=serve, daemon=True).start()
        assert torch.equal(served(), model(x))
        model.load_state_dict(new.state_dict())
        assert torch.equal(served(), new(x))
        model.load_state_dict(floats.state_dict())
        assert torch.equal(served(), kc.kernelize(floats, quantize="int4")(x))
        with pytest.raises(RuntimeError, match="quantized weight in shared memory"):
            model.weight.zero_()
        assert torch.equal(model(x), served())
    """)


def test_a_state_dict_is_a_view_of_the_codes_and_a_load_keeps_the_parameter():
    layer, _ = pair()
    weight, state = layer.weight, layer.state_dict()
    other = kc.kernelize(nn.Linear(40, 50), quantize="int8")
    layer.load_state_dict(other.state_dict())
    assert layer.weight is weight
    assert_close(state, other.state_dict(), rtol=0, atol=0)


def test_a_skeleton_on_the_meta_device_takes_weights_by_assignment():
    layer, _ = pair(4)
    skeleton = copy.deepcopy(layer).to("meta")
    assert skeleton.weight.is_meta
    skeleton.load_state_dict(layer.state_dict(), assign=True)
    assert torch.equal(skeleton(X), layer(X))
    empty = copy.deepcopy(layer).to("meta").to_empty(device="cpu")
    empty.load_state_dict(layer.state_dict())
    assert torch.equal(empty(X), layer(X))


def test_the_parameter_itself_is_saved_whole_or_refused(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    layer, twin = pair(4)
    torch.save(dict(layer.named_parameters()), file := io.BytesIO())
    file.seek(0)
    assert torch.equal(torch.load(file, weights_only=False)["weight"], twin.weight)
    with pytest.raises(RuntimeError, match="quantized weight"):
        safetensors.save_file(dict(layer.named_parameters()), tmp_path / "raw.safetensors")


def test_functional_call_and_vmap_read_it():
    layer, twin = pair()
    assert_close(torch.func.functional_call(layer, {"weight": NEW}, X), X @ NEW.T + twin.bias)
    assert_close(torch.func.functional_call(twin, dict(layer.named_parameters()), X), layer(X))
    assert_close(torch.vmap(layer)(X), twin(X))
    assert is_quantized(layer)


def test_a_compiled_model_runs_on_the_codes_and_follows_a_load(build, ids, traced):
    model = kc.kernelize(build(tie_word_embeddings=True), quantize="int4")
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    other = kc.kernelize(build(tie_word_embeddings=True), quantize="int4")
    other.load_state_dict({name: each.flip(0) for name, each in build(tie_word_embeddings=True).state_dict().items()})
    for source in (model, other):
        model.load_state_dict(source.state_dict())
        out, calls = traced(exactly, lambda: compiled(ids, use_cache=False))
        assert calls["quantized_linear"] == 15
        assert_close(out.logits, exactly(source, ids).logits, rtol=2e-4, atol=2e-4)


@pytest.mark.slow
def test_an_exported_or_traced_layer_saves_and_runs_without_this_library(tmp_path, run_python):
    layer, twin = pair()
    program, traced = torch.export.export(layer, (X,)), torch.jit.trace(layer.eval(), X, check_trace=False)
    assert_close(program.module()(X), twin(X))
    torch.export.save(program.run_decompositions({}), tmp_path / "exported.pt2")
    torch.jit.save(traced, tmp_path / "traced.pt")
    torch.jit.save(torch.jit.freeze(traced), io.BytesIO())
    torch.save((X, twin(X)), tmp_path / "expected.pt")
    run_python("""
        import sys, torch
        sys.modules["kernel_core"] = None
        x, expected = torch.load("expected.pt")
        for module in (torch.export.load("exported.pt2").module(), torch.jit.load("traced.pt")):
            torch.testing.assert_close(module(x), expected)
    """)


@pytest.mark.filterwarnings("ignore:a quantized weight was written to")
def test_a_compiled_layer_follows_a_write():
    layer, twin = pair()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(X), layer(X))
    for _ in range(2):
        for each in (layer, twin):
            each.weight[:5].mul_(3)
        assert_close(compiled(X), twin(X))


@pytest.mark.parametrize("step", [lambda layer: layer.to("cpu"), nn.Module.float, nn.Module.cpu])
@pytest.mark.filterwarnings("ignore:a quantized weight was written to")
def test_a_view_outlives_a_move_that_changes_nothing(step):
    layer, _ = pair()
    view = layer.weight.data
    step(layer)
    view.zero_()
    assert torch.equal(layer(X), layer.bias.expand(3, -1))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_float_parameter_refuses_to_share_its_data_and_other_subclasses_may(mode):
    (layer, _), other = pair(), nn.Linear(40, 50)
    before = other(X)
    for source in (layer.weight, layer.weight.data, layer.weight.detach()):
        with mode(), pytest.raises(RuntimeError, match="quantized weight has no float memory"):
            other.weight.data = source
    assert torch.equal(other(X), before)
    with mode(), torch._subclasses.FakeTensorMode():
        fake = torch.ones(4)
        fake.data = torch.ones(5)
    assert fake.shape == (5,)


@pytest.mark.parametrize("where", ["cpu", "disk"])
def test_accelerate_offloads_a_quantized_model(where, build, ids, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model = kc.kernelize(build(tie_word_embeddings=True), quantize="int8")
    expected = exactly(model, ids).logits
    accelerate.cpu_offload(model, "cpu") if where == "cpu" else accelerate.disk_offload(model, tmp_path, "cpu")
    for _ in range(2):
        assert_close(exactly(model, ids).logits, expected, rtol=2e-4, atol=2e-4)
