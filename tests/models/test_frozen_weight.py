"""A frozen layer's `weight`: each write takes effect, for a packing kernel too, or is refused."""

import copy
import io
import pickle
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import kernel_core as kc
from tests.models.test_quantized_weight import NEW, READS, REFUSED, WRITES, X

pytestmark = pytest.mark.filterwarnings("ignore:a quantized weight was written to")


class Transposed(nn.Module):
    """As GPT-2's layers, with a weight of the shape that the others have."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(50, 40)), nn.Parameter(torch.randn(40))

    def forward(self, x):
        return x @ self.weight + self.bias


def pair(kind="float"):
    """A frozen layer, an ordinary one with its values, and an input."""
    torch.manual_seed(1)
    twin = (Transposed() if kind == "transposed" else nn.Linear(40, 50)).requires_grad_(False)
    layer = kc.kernelize(copy.deepcopy(twin), freeze=True, quantize="int8" if kind == "int8" else None)
    twin.weight.copy_(layer.weight)
    return layer, twin, NEW.T[:3] if kind == "transposed" else X


@pytest.fixture(params=["float", "transposed", "int8"])
def layers(request, packing):
    """`pair`, with the weight packed."""
    layer, twin, x = pair(request.param)
    layer(x)
    assert packing.packs == 1
    return layer, twin, x


def test_reading_gives_the_values_and_keeps_the_pack(layers, packing):
    layer, twin, x = layers
    for mode in (torch.no_grad, torch.inference_mode):
        for name, read in READS.items():
            with mode():
                assert_close(read(layer.weight) + 0, read(twin.weight), msg=name)
    assert_close(layer(x), twin(x))
    assert packing.packs == 1


MORE_WRITES = {
    "unsafe_split": lambda layer: layer.weight.unsafe_split(20)[1].zero_(),
    "unsafe_chunk": lambda layer: layer.weight.unsafe_chunk(2)[1].zero_(),
    "a shallow copy": lambda layer: copy.copy(layer.weight).zero_(),
    "max_norm": lambda layer: nn.functional.embedding(torch.tensor([1, 2]), layer.weight, max_norm=0.1),
    "load": lambda layer: layer.load_state_dict({"weight": torch.eye(50, 40).half() * 127}, strict=False),
    "assign": lambda layer: layer.load_state_dict({"weight": torch.eye(50, 40) * 127}, strict=False, assign=True),
}


@pytest.mark.parametrize("kind", ["float", "transposed", "int8"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_takes_effect_exactly_and_is_packed_anew(kind, mode, packing):
    for name, write in (WRITES | MORE_WRITES).items():
        layer, twin, x = pair(kind)
        layer(x)
        packing.packs = 0
        with mode():
            write(twin)
            write(layer)
        assert torch.equal(layer.weight, twin.weight), name
        for _ in range(2):
            assert_close(layer(x), twin(x), rtol=1e-4, atol=1e-4, msg=name)
        assert packing.packs == 1, name


def test_a_write_that_cannot_take_effect_names_freezing_and_leaves_the_layer(layers):
    layer, twin, x = layers
    sharing = [np.from_dlpack, lambda w: setattr(nn.Linear(40, 50).weight, "data", w.data)]
    for write in (*REFUSED.values(), *sharing):
        with pytest.raises((RuntimeError, ValueError), match="frozen"):
            write(layer.weight)
    with pytest.raises(RuntimeError, match="Cannot access data pointer"):  # torch asks the tensor nothing here
        torch.utils.dlpack.to_dlpack(layer.weight)
    with pytest.raises(RuntimeError, match="size"):
        layer.weight.copy_(NEW.T)
    with pytest.raises(RuntimeError, match=r"into a frozen .* got the shape \[40, 50\]"):
        layer.load_state_dict({"weight": NEW.T, "bias": twin.bias + 1})
    assert torch.equal(layer.weight, twin.weight)
    assert_close(layer(x), twin(x))


def test_no_copy_shares_its_memory(layers):
    layer, twin, x = layers
    weight, state = layer.weight, layer.state_dict()
    copies = [weight.clone(), weight.double(), copy.deepcopy(weight), pickle.loads(pickle.dumps(weight))]
    copies += [*copy.deepcopy(state).values(), *pickle.loads(pickle.dumps(state)).values()]
    for each in copies:
        each.zero_()
    array = np.asarray(weight)
    with warnings.catch_warnings(action="ignore"):  # torch writes to a read-only array
        torch.from_numpy(array).zero_()
    assert weight.data_ptr() >> 62  # no address
    assert torch.equal(layer.weight, twin.weight)
    assert_close(layer(x), twin(x))


@pytest.mark.parametrize("kind", ["float", "transposed"])
def test_a_state_dict_of_floats_takes_writes_and_saves_as_plain_tensors(kind, packing, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    layer, twin, x = pair(kind)
    state = layer.state_dict()
    for index in range(2):
        layer(x)
        state["weight"][index].zero_()
        twin.weight[index].zero_()
        assert_close(layer(x), twin(x))
        torch.save(state, tmp_path / "state.pt")
        safetensors.save_file(state, tmp_path / "state.safetensors")
        for loaded in (torch.load(tmp_path / "state.pt"), safetensors.load_file(tmp_path / "state.safetensors")):
            assert type(loaded["weight"]) is torch.Tensor
            assert_close(loaded, twin.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_of_codes_refuses_writes_and_loads_anywhere(assign, packing, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    layer, twin, x = pair("int8")
    state = layer.state_dict()
    for key in ("weight", "weight_codes", "weight_scales"):
        with pytest.raises(RuntimeError, match="frozen"):
            state[key][0].zero_()
    safetensors.save_file(state, tmp_path / "state.safetensors")
    torch.save(state, tmp_path / "state.pt")
    parameters = dict(layer.named_parameters())
    files = safetensors.load_file(tmp_path / "state.safetensors"), torch.load(tmp_path / "state.pt")
    for source in (state, parameters, *files):
        for options in (dict(quantize="int8"), dict(quantize="int8", freeze=True), dict(freeze=True)):
            other = kc.kernelize(nn.Linear(40, 50), **options)
            other.load_state_dict(source, assign=assign)
            assert torch.equal(other.weight, twin.weight)
            assert ("weight_codes" in other.state_dict()) == ("quantize" in options)
            if source is state or source is parameters:  # the layer must not share what it was given
                other.load_state_dict({"weight": NEW}, strict=False)
    assert torch.equal(layer.weight, twin.weight)
    assert_close(layer(x), twin(x))


@pytest.mark.parametrize("assign", [False, True])
def test_a_load_copies_the_values(assign, packing):
    (layer, twin, x), stock = pair(), nn.Linear(40, 50)
    weight, state = layer.weight, {"weight": NEW.clone(), "bias": twin.bias}
    layer.load_state_dict(state, assign=assign)
    state["weight"].zero_()
    stock.load_state_dict(layer.state_dict(), assign=assign)
    stock.weight.mul_(2)
    assert (layer.weight is weight) != assign  # as in torch
    assert_close(layer(x), x @ NEW.T + twin.bias)
    assert_close(stock(x), x @ (2 * NEW).T + twin.bias)


def test_a_parameter_from_before_freezing_is_still_the_layers(packing):
    layer, twin = nn.Linear(40, 50), nn.Linear(40, 50)
    twin.load_state_dict(layer.state_dict())
    weight, memory = layer.weight, weakref.ref(layer.weight.untyped_storage())
    optimizers = [torch.optim.Adam(each.parameters(), lr=0.1) for each in (layer, twin)]

    def step(*, backward):
        for each, optimizer in zip((layer, twin), optimizers, strict=True):
            if backward:
                with torch.enable_grad():
                    each(X).square().sum().backward()
            optimizer.step()
        assert_close(layer(X), twin(X), rtol=1e-4, atol=1e-4)

    step(backward=True)
    kc.kernelize(layer, freeze=True)
    assert memory() is None
    layer(X)
    step(backward=False)  # with the gradient that it had
    assert packing.packs == 2
    kc.restore(layer)
    step(backward=True)
    assert layer.weight is weight
    assert type(weight) is nn.Parameter


def test_a_parameter_that_torch_cannot_change_is_replaced_with_a_warning():
    layer = nn.Linear(40, 50)
    row, before = layer.weight[0], layer(X)
    with pytest.warns(UserWarning, match="being frozen or restored"):
        kc.kernelize(layer, freeze=True)
    row.zero_()
    assert "frozen" in str(kc.report(layer))
    assert_close(layer(X), before)


def test_a_weight_that_is_set_to_learn_thaws_and_learns(layers):
    layer, twin, x = layers
    with pytest.warns(UserWarning, match="is to learn"):
        layer.requires_grad_()
    for each in (layer, twin.requires_grad_()):
        with torch.enable_grad():
            each(x).square().mean().backward()
        torch.optim.SGD(each.parameters(), lr=0.1).step()
    assert_close(layer(x), twin(x))
    assert "frozen" not in str(kc.report(layer))
    assert "frozen" in str(kc.report(kc.kernelize(layer, freeze=True)))
    assert_close(layer(x), twin(x))
    assert kc.restore(layer).weight.requires_grad


def test_gradients_pass_through_it_with_the_values_that_the_call_had():
    layer, twin, x = pair()
    with torch.enable_grad():
        out = layer(x := x.clone().requires_grad_())
        layer.weight.zero_()
        out.sum().backward()
    assert_close(x.grad, twin.weight.sum(0).expand(3, -1))


def test_pruning_takes_effect(layers):
    layer, twin, x = layers
    for each in (layer, twin):
        prune.l1_unstructured(each, "weight", 0.5)
    assert_close(layer(x), twin(x))
    assert_close(kc.restore(layer)(x), twin(x))


def test_a_cast_packs_anew_and_a_move_that_changes_nothing_does_not(layers, packing):
    layer, twin, x = layers
    layer.to("cpu").float()(x)
    assert packing.packs == 1
    assert_close(layer.double()(x.double()), twin.double()(x.double()))
    skeleton = copy.deepcopy(layer).to("meta")
    empty = copy.deepcopy(skeleton).to_empty(device="cpu")
    packing.packs = 0
    for each in (skeleton, empty):
        each.load_state_dict(layer.state_dict(), assign=each is skeleton)
        assert_close(each(x.double()), twin(x.double()))
    assert packing.packs == 2


def test_autocast_packs_once(layers, packing):
    layer, twin, x = layers
    packing.packs = packing.calls = 0
    for _ in range(3):
        with torch.autocast("cpu"):
            out = layer(x)
            assert out.dtype == twin(x).dtype
    assert (out - twin(x)).norm() < 0.02 * twin(x).norm()
    assert (packing.packs, packing.calls) == (not layer.weight.bits, 3)


def test_copies_are_frozen_and_independent(layers, packing):
    layer, twin, x = layers
    torch.save(layer, file := io.BytesIO())
    for other in (copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert_close(other(x), twin(x))
        other.weight.zero_()
        assert_close(other(x), twin.bias.expand(3, -1))
    assert packing.packs == 5
    assert_close(layer(x), twin(x))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_layer_uses_the_pack_and_follows_a_write(backend, layers, packing):
    layer, twin, x = layers
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    for packs in (1, 2, 3):
        packing.calls = 0
        for _ in range(2):
            assert_close(compiled(x), twin(x))
        assert (packing.packs, packing.calls) == (packs, 2)
        for each in (layer, twin):
            each.weight[:5].mul_(2)


def test_a_layer_that_was_compiled_follows_freezing_and_restoring(packing):
    torch.compiler.reset()
    layer = nn.Linear(40, 50)
    compiled = torch.compile(nn.Sequential(layer), backend="aot_eager")
    for step in (lambda model: model, lambda model: kc.kernelize(model, freeze=True), kc.restore):
        step(compiled)
        layer.weight.mul_(2)
        assert_close(compiled(X), X @ layer.weight.T + layer.bias)
    assert packing.calls == 1


def test_compiled_code_cannot_write_to_it(layers):
    layer, twin, x = layers
    with pytest.raises(RuntimeError, match="cannot write to a frozen weight"):
        torch.compile(lambda: layer.weight.mul_(2), backend="aot_eager")()
    assert_close(layer(x), twin(x))


@pytest.mark.slow
def test_an_exported_layer_shares_no_writable_memory_with_it(layers):
    layer, twin, x = layers
    program = torch.export.export(layer, (x,))
    assert_close(program.module()(x), twin(x))
    plain = program.run_decompositions({})
    torch.export.save(plain, file := io.BytesIO())
    assert_close(torch.export.load(io.BytesIO(file.getvalue())).module()(x), twin(x))
    for name, tensor in plain.state_dict.items():
        if "bias" not in name:
            tensor.zero_()
    assert torch.equal(layer.weight, twin.weight)


@pytest.mark.slow
def test_in_shared_memory_no_process_can_change_it(run_python):
    run_python("""
        import pytest, torch, kernel_core as kc
        torch.set_grad_enabled(False)
        x, (ours, theirs) = torch.randn(2, 64), torch.multiprocessing.Pipe()
        forked, sent = (kc.kernelize(torch.nn.Linear(64, 32), freeze=True) for _ in range(2))

        def refuses(model):
            for write in (model.weight.zero_, lambda: model.load_state_dict(torch.nn.Linear(64, 32).state_dict())):
                with pytest.raises(RuntimeError, match="frozen weight in shared memory"):
                    write()
            return model(x).tolist()

        expected = [each(x).tolist() for each in (forked, sent)]
        forked.share_memory()
        serve = lambda: theirs.send([refuses(forked), refuses(theirs.recv())])
        torch.multiprocessing.get_context("fork").Process(target=serve, daemon=True).start()
        ours.send(sent)
        assert ours.poll(100)
        assert ours.recv() == expected == [refuses(forked), refuses(sent)]
    """)


def test_a_parameter_made_of_its_data_shares_its_values(packing):
    layer, _, x = pair()
    layer(x)
    with pytest.warns(UserWarning, match="a frozen weight is to learn"):
        other = nn.Parameter(layer.weight.data)
    with torch.no_grad():
        other.zero_()
        assert_close(layer(x), layer.bias.expand(*x.shape[:-1], 50))


def test_out_cannot_reshape_it_and_no_result_shares_its_memory(layers):
    layer, twin, x = layers
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with pytest.raises(RuntimeError, match="out= cannot change the shape of a frozen"):
            torch.add(torch.ones(4, 40), 1, out=layer.weight.data)
        torch.sparse_csr_tensor(torch.arange(51) * 40, torch.arange(40).repeat(50), layer.weight.data.view(-1)).mul_(2)
    with pytest.raises(ValueError, match="read-only copy"):
        np.add.at(layer.weight.numpy(), (0, 0), 5)
    assert torch.equal(layer.weight.clone(), twin.weight)
    assert_close(layer(x), twin(x))


def test_assigning_to_one_layer_of_a_tie_leaves_the_other():
    model = nn.Sequential(nn.Embedding(50, 40), nn.Linear(40, 50, bias=False))
    model[1].weight = model[0].weight
    before = model[0].weight.detach().clone()
    kc.kernelize(model, freeze=True)[1].load_state_dict({"weight": torch.zeros(50, 40)}, assign=True)
    assert torch.equal(model[0].weight.clone(), before)
    assert not model(torch.arange(3)).any()


def test_accelerate_saves_it(tmp_path):
    from accelerate import Accelerator
    from safetensors.torch import load_file

    layer, twin, _ = pair()
    Accelerator(cpu=True).save_model(layer, tmp_path)
    assert_close(load_file(tmp_path / "model.safetensors"), dict(twin.state_dict()))


def test_restore_thaws_a_pruned_layer():
    layer = kc.restore(prune.l1_unstructured(pair()[0], "weight", 0.5))
    assert type(layer.weight_orig) is nn.Parameter


@pytest.mark.slow
def test_a_view_of_it_may_cross_a_graph_break(layers):
    layer, twin, x = layers

    def step(layer):
        weight = layer.weight.T
        torch._dynamo.graph_break()
        return layer(x), weight + 0

    torch.compiler.reset()
    assert_close(torch.compile(step, backend="aot_eager")(layer), step(twin))
