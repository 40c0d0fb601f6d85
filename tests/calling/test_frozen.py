import copy
import gc
import io
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import Tensor
from torch.testing import assert_close

import kernel_core as kc
from kernel_core.testing import samples

X, W = torch.randn(3, 8), torch.randn(5, 8)


class Packing:
    """A linear kernel that wants its weight transposed."""

    def __init__(self, **limits):
        self.packs = []
        self.kernel = kc.Kernel("linear", self.run, name="packed", prepare={"weight": self.pack}, **limits)

    def pack(self, weight):
        pack = weight.T.contiguous()
        self.packs.append(weakref.ref(pack))
        return pack

    def run(self, x, weight):
        return x @ weight


@pytest.fixture
def packing(add_backend):
    made = Packing()
    add_backend("acme", made.kernel)
    return made


def test_a_weight_is_packed_once_for_every_size_spelling_and_setting(packing):
    weight = kc.freeze(W)
    for rows in range(1, 20):
        x = torch.randn(rows, 8)
        assert_close(kc.ops.linear(x, weight), x @ W.T)
        with kc.use(strict=True), torch.inference_mode():
            assert_close(kc.ops.linear(weight=weight, x=x.numpy()), (x @ W.T).numpy())
        kc.configure()
    assert len(packing.packs) == 1


def test_weights_of_one_shape_keep_their_own_packs(packing):
    for weight in (W, -W, W):
        assert_close(kc.ops.linear(X, kc.freeze(weight)), X @ weight.T)


def test_a_plain_weight_is_declined_with_the_reason(packing, ran):
    assert ran(kc.ops.linear, X, kc.freeze(W)) == ["acme/packed"]
    assert ran(kc.ops.linear, X, W) != ["acme/packed"]
    assert "packs 'weight', which is not frozen" in kc.explain("linear", X, W).candidates[0].reason
    assert kc.explain("linear", X, kc.TensorSpec((5, 8), frozen=True)).chosen.backend == "acme"


@pytest.mark.parametrize("op", kc.ops.__all__)
def test_every_tensor_that_an_op_reads_may_be_frozen(op):
    for name, given in list(samples(op))[::9]:
        weights = {key for key, value in given.items() if isinstance(value, Tensor | kc.QuantizedWeight)}
        frozen = {key: kc.freeze(given[key]) for key in weights - {"keys", "values"}}
        plain = given | {key: each.thaw() for key, each in frozen.items()}
        call = kc.explain(op, **given | frozen).call
        assert {key for key in weights if call[key].frozen} == frozen.keys()
        fn = getattr(kc.ops, op)
        assert_close(fn(**given | frozen), fn(**plain), rtol=0, atol=0, equal_nan=True, msg=name)


def test_other_kernels_get_plain_values():
    seen = []
    kernels = [kc.Kernel(op, lambda x, weight: seen.append(type(weight))) for op in ("linear", "quantized_linear")]
    with kc.use(kernels=kernels):
        kc.ops.linear(X, kc.freeze(torch.nn.Parameter(W)))
        kc.ops.quantized_linear(X, kc.freeze(kc.quantize(W)))
    assert seen == [Tensor, kc.QuantizedWeight]


@pytest.mark.parametrize(
    "write",
    [Tensor.zero_, lambda t: t.data.mul_(2), lambda t: t.numpy().fill(0), lambda t: t.untyped_storage().resize_(0)],
)
def test_no_write_to_the_source_or_to_a_thawed_copy_reaches_it(packing, write):
    source, quantized = W.clone(), kc.quantize(W)
    dense, codes = kc.freeze(source), kc.freeze(quantized)
    expected = kc.ops.quantized_linear(X, quantized)
    for tensor in (source, dense.thaw(), quantized.codes, codes.thaw().codes):
        write(tensor)
    assert_close(kc.ops.linear(X, dense), X @ W.T)
    assert_close(kc.ops.linear(X, dense, backend="cpu_ref"), X @ W.T)
    assert torch.equal(kc.ops.quantized_linear(X, codes), expected)


def test_nothing_writes_to_it_through_an_op():
    @kc.define_op("frozen::fill", mutates=["target"])
    def fill(target: Tensor) -> None:
        target.fill_(1)

    @kc.define_op("frozen::row")
    def row(weight: Tensor) -> Tensor:
        return weight[0]

    weight = kc.freeze(W)
    for fn in (fill, torch.compile(fill, backend="aot_eager")):
        with pytest.raises(kc.ArgumentError, match="'target': got a frozen weight"):
            fn(weight)
    with pytest.raises(AttributeError):
        weight.data = W
    row(weight).zero_()
    assert torch.equal(weight.thaw(), W)


def test_packs_die_with_the_weight_and_are_never_saved(packing):
    weight = kc.freeze(W)
    kc.ops.linear(X, weight)
    torch.save(weight, file := io.BytesIO())
    copies = [copy.copy(weight), copy.deepcopy(weight), torch.load(io.BytesIO(file.getvalue()))]
    del weight
    assert packing.packs[0]() is None
    for each in copies:
        assert_close(kc.ops.linear(X, each), X @ W.T)
    assert len(packing.packs) == 4


def test_a_scoped_kernels_packs_last_as_long_as_its_functions():
    weight, made = kc.freeze(W), Packing()
    for strict in (True, False, True):
        with kc.use(kernels=[made.kernel], strict=strict):
            assert_close(kc.ops.linear(X, weight), X @ W.T)
    (pack,) = made.packs
    del made
    gc.collect()
    assert pack() is None


def test_threads_share_one_packing(add_backend):
    packed = []
    pack = {"weight": lambda weight: time.sleep(0.05) or packed.append(1) or weight}
    add_backend("acme", kc.Kernel("linear", lambda x, weight: x @ weight.T, prepare=pack))
    weight = kc.freeze(W)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: kc.ops.linear(X, weight), range(4)))
    assert packed == [1]


def test_a_pack_that_is_unavailable_leaves_the_call_to_the_next_kernel(add_backend):
    def pack(weight):
        raise kc.KernelUnavailable("no memory for a pack")

    add_backend("acme", kc.Kernel("linear", lambda x, weight: x, prepare={"weight": pack}))
    assert_close(kc.ops.linear(X, kc.freeze(W)), X @ W.T)


def test_autocast_packs_the_cast_weight_once(packing):
    weight = kc.freeze(W)
    for _ in range(3):
        with torch.autocast("cpu"):
            assert_close(kc.ops.linear(X, weight), torch.nn.functional.linear(X, W))
    assert [each().dtype for each in packing.packs] == [torch.bfloat16]


def test_it_has_no_gradient_and_loses_none_of_the_others():
    source, x = W.clone().requires_grad_(), X.clone().requires_grad_()
    with torch.inference_mode():
        weight = kc.freeze(source)
    kc.ops.linear(x, weight).sum().backward()
    assert source.grad is None
    assert_close(x.grad, W.sum(0).expand(3, 8))
    assert_close(torch.vmap(lambda row: kc.ops.linear(row, weight))(X), X @ W.T)


def test_to_gives_a_frozen_weight():
    weight = kc.freeze(W)
    assert weight.to("cpu") is weight is kc.freeze(weight)
    assert torch.equal(weight.to(torch.float16).thaw(), W.half())
    assert kc.freeze(kc.quantize(W)).to("meta").device.type == "meta"


def test_profiles_tell_frozen_calls_from_plain_ones(packing, tmp_path, ran):
    weight, path = kc.freeze(W), tmp_path / "profile.json"
    tuning = kc.tune(lambda: kc.ops.linear(X, weight), path, progress=False)
    assert "acme/packed" in tuning.results[0].seconds
    with kc.trace() as trace:
        kc.ops.linear(X, weight)
    trace.save(path)
    with kc.use(profile=path, strict=True):
        assert kc.explain("linear", X, weight).profile == str(path)
        assert kc.explain("linear", X, W).misfit is None


@pytest.mark.parametrize("given", [W.numpy(), None, W.to_sparse(), torch.nn.UninitializedParameter()])
def test_freeze_names_what_it_cannot_take(given):
    with pytest.raises(kc.ArgumentError, match="freeze: argument 'weight'"):
        kc.freeze(given)


def test_a_frozen_weight_of_the_wrong_kind_is_named():
    with pytest.raises(kc.ArgumentError, match="'weight': got a Quantized"):
        kc.ops.linear(X, kc.freeze(kc.quantize(W)))
    with pytest.raises(kc.ArgumentError, match=r"'weight': got shape \[5, 8\]"):
        kc.ops.linear(W.T, kc.freeze(W))


@pytest.mark.parametrize("name", ["wieght", "bias"])
def test_only_a_tensor_that_the_kernel_takes_can_be_prepared(name):
    with pytest.raises(kc.ArgumentError, match=f"prepares '{name}'"):
        kc.use(kernels=[kc.Kernel("linear", lambda x, weight: x, prepare={name: torch.clone})])
