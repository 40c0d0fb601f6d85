import itertools
import json
import random
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import kernel_core as kc
from kernel_core._measure.tuning import workload
from kernel_core._selection.process import find_op
from kernel_core._selection.ranking import reference_kernel
from kernel_core.testing import samples

X = torch.randn(4, 64, generator=torch.Generator().manual_seed(0))
pytestmark = pytest.mark.filterwarnings("error::kernel_core.ProfileWarning")


def chosen(path, op, *args, **kwargs):
    with kc.use(profile=path):
        why = kc.explain(op, *args, **kwargs)
    return why.chosen.id if why.profile else None


def tune(fn, path, **options):
    """Among the planted kernels alone, so that their costs decide."""
    return kc.tune(kc.use(disable="cpu_ref")(fn), path, progress=False, **options)


def test_a_slower_kernel_of_higher_priority_loses_on_the_real_clock(add_backend, softmax, path, ran, capsys):
    add_backend("acme", softmax(fn=lambda x: time.sleep(0.02) or x.softmax(-1)))
    assert ran(kc.ops.softmax, X) == ["acme/k"]
    tuning = kc.tune(lambda: kc.ops.softmax(X), path=path)
    with kc.use(profile=path, strict=True):
        assert ran(kc.ops.softmax, X) == ["cpu_ref/torch"]
    assert tuning.results[0].seconds["acme/k"] >= 0.02
    assert "[1/1] softmax(float32[4, 64]): cpu_ref/torch (" in capsys.readouterr().err
    assert "replaces acme/k" in str(tuning)


@pytest.mark.parametrize(
    ("challenger", "wins"),
    [([0.3], True), ([0.9], True), ([0.98], False), ([1.5], False), ([0.6, 0.6, 0.6, 1.3, 1.3], False)],
)
def test_a_challenger_must_win_beyond_the_noise(challenger, wins, add_backend, softmax, costing, path):
    seconds = itertools.cycle(challenger)
    add_backend("acme", softmax("first", costing(1), priority=1), softmax("other", costing(lambda: next(seconds))))
    tune(lambda: kc.ops.softmax(X), path, budget=1e9)
    assert chosen(path, "softmax", X) == ("acme/other" if wins else "acme/first")


def test_each_range_of_sizes_has_its_own_winner(add_backend, softmax, costing, path):
    def by_rows(x):
        return costing(0.01 * len(x))(x)

    add_backend("acme", softmax("flat", costing(0.1)), softmax("rows", by_rows))
    tune(lambda: [kc.ops.softmax(torch.ones(rows, 8)) for rows in (1, 60)], path)
    assert [chosen(path, "softmax", torch.ones(rows, 8)) for rows in (1, 50, 500)] == ["acme/rows", "acme/flat", None]


def test_a_winner_that_declines_part_of_a_range_shares_it(add_backend, softmax, costing, path):
    tiled = softmax("tiled", costing(0.01), accepts=lambda call: call["x"].shape[0] % 2 == 0)
    add_backend("acme", softmax("any", costing(0.1), priority=1), tiled)
    tune(lambda: [kc.ops.softmax(torch.ones(rows)) for rows in (15, 10)], path)
    assert [chosen(path, "softmax", torch.ones(rows)) for rows in (11, 12)] == ["acme/any", "acme/tiled"]


def crash(x):
    raise RuntimeError("illegal instruction")


BUFFER = torch.empty(4, 64)
WRONG = {
    "values": (lambda x: x.softmax(-1) * 1.001, "values are wrong"),
    "unwritten": (lambda x: torch.empty_like(x), "values are wrong"),
    "dtype": (lambda x: x.softmax(-1).double(), "its dtype is float64"),
    "right only on the dummy input": (lambda x: torch.full_like(x, 1 / x.shape[-1]), "values are wrong"),
    "writes to its input": (lambda x: x.sub_(1).softmax(-1), "wrote to its input 'x'"),
    "reuses its output": (lambda x: BUFFER.copy_(x.softmax(-1)), "shares memory with that of the call before"),
    "raises": (crash, "raised RuntimeError: illegal instruction"),
}


@pytest.mark.parametrize("fault", WRONG)
def test_a_faster_wrong_kernel_never_wins(fault, add_backend, softmax, costing, path):
    fn, message = WRONG[fault]
    add_backend("acme", softmax("right", costing(0.1), priority=1), softmax("wrong", fn))
    x = torch.nn.Parameter(torch.zeros(4, 64), requires_grad=False)
    with pytest.warns(kc.ProfileWarning, match=f"rejected acme/wrong for softmax.*{message}"):
        [result] = tune(lambda: kc.ops.softmax(x), path).results
    assert chosen(path, "softmax", x) == "acme/right"
    assert "acme/wrong" not in result.seconds
    assert not x.any()


ZEROS, ONES = torch.zeros(1, 2, 4, 8), torch.ones(8)
HIDDEN = {
    "gated_activation": (lambda gate, up: gate * up, (ZEROS, ZEROS)),
    "attention": (lambda q, k, v: v.clone(), (ZEROS, ZEROS, ZEROS)),
    "rms_norm": (lambda x, weight: torch.rms_norm(x, (8,), eps=1e-6), (ZEROS, ONES)),
    "softmax": (lambda x: torch.full(x.shape, 1 / 8), (ONES.expand(4, 8),)),
}


@pytest.mark.parametrize("op", HIDDEN)
def test_dummy_inputs_and_fresh_weights_hide_no_fault(op, add_backend, path):
    fn, arguments = HIDDEN[op]
    add_backend("acme", kc.Kernel(op, fn, name="wrong"))
    with pytest.warns(kc.ProfileWarning, match="rejected acme/wrong.*values are wrong"):
        kc.tune(lambda: getattr(kc.ops, op)(*arguments), path, progress=False)
    assert chosen(path, op, *arguments) == "cpu_ref/torch"


def test_random_values_that_an_op_refuses_are_tried_in_its_first_tensor_alone(add_backend, path):
    @kc.define_op("tuning::scaled")
    def scaled(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        if (scale <= 0).any():
            raise ValueError("scale must be positive")
        return x * scale

    add_backend("acme", kc.Kernel("tuning::scaled", lambda x, scale: torch.zeros_like(x), name="zeros"))
    with pytest.warns(kc.ProfileWarning, match="rejected acme/zeros"):
        kc.tune(lambda: scaled(ZEROS, ONES), path, progress=False)


def test_a_kernel_may_return_its_input_only_if_the_op_does(add_backend, path):
    @kc.define_op("tuning::copy")
    def copy(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    @kc.define_op("tuning::view")
    def view(x: torch.Tensor) -> torch.Tensor:
        return x[:]

    add_backend("acme", *(kc.Kernel(op, lambda x: x, name="k") for op in ("tuning::copy", "tuning::view")))
    with pytest.warns(kc.ProfileWarning, match="tuning::copy.*shares memory with 'x'"):
        tuning = kc.tune(lambda: [copy(X), view(X)], path, progress=False)
    assert [each.op for each in tuning.results if each.rejected] == ["tuning::copy"]


def test_a_kernel_that_is_wrong_at_one_size_loses_all_even_as_the_default(add_backend, softmax, costing, path):
    add_backend("acme", softmax(fn=lambda x: x.softmax(-1) * (1 if x.shape[-1] % 8 == 0 else 2)))
    add_backend("slow", softmax(fn=costing(0.1)), priority=1)
    with pytest.warns(kc.ProfileWarning, match="rejected acme/k"):
        tune(lambda: [kc.ops.softmax(torch.ones(width)) for width in (4096, 16, 15)], path)
    assert chosen(path, "softmax", torch.ones(4096)) == "slow/k"
    document = json.loads(path.read_text())
    assert list(document.pop("rejected")["softmax"]) == ["acme/k"]
    assert "acme" not in str(document)


def test_a_wrong_gradient_never_wins(add_backend, softmax, costing, path):
    halved = softmax("halved", lambda x: (x.softmax(-1) + x.softmax(-1).detach()) / 2, differentiable=True)
    quick = softmax("quick", costing(0.01), differentiable=True)
    add_backend("acme", softmax("slow", costing(0.1), differentiable=True, priority=1), halved, quick)
    x = X.clone().requires_grad_()
    with pytest.warns(kc.ProfileWarning, match="acme/halved.*the gradient of 'x'"), torch.no_grad():
        tune(torch.enable_grad()(lambda: kc.ops.softmax(x)), path)
    assert chosen(path, "softmax", x) == "acme/quick"
    assert x.grad is None


def test_a_kernel_that_fails_only_when_repeated_costs_only_itself(add_backend, softmax, costing, path):
    calls = itertools.count()
    leaky = softmax("leaky", lambda x: crash(x) if next(calls) > 8 else x.softmax(-1))
    add_backend("acme", softmax("slow", costing(0.1), priority=1), leaky, softmax("quick", costing(0.01)))
    with pytest.warns(kc.ProfileWarning, match="rejected acme/leaky.*illegal instruction while it was timed"):
        tune(lambda: kc.ops.softmax(X), path)
    assert chosen(path, "softmax", X) == "acme/quick"


def test_a_kernel_that_turns_out_unavailable_is_no_fault(add_backend, softmax, path):
    def no_compiler(x):
        raise kc.KernelUnavailable("no compiler")

    add_backend("acme", softmax("jit", no_compiler, priority=1), softmax("plain"))
    tune(lambda: kc.ops.softmax(X), path)
    assert chosen(path, "softmax", X) == "acme/plain"


@kc.define_op("tuning::accumulate", mutates=("total",))
def accumulate(total: torch.Tensor, x: torch.Tensor) -> None:
    total.add_(x)


def test_mutated_arguments_change_once_and_are_checked_with_their_layout(add_backend, costing, path):
    layouts = set()

    def add(total, x):
        layouts.add((total.stride(), total.data_ptr() % 64, x.stride()))
        total += x

    idle = kc.Kernel("tuning::accumulate", lambda total, x: None, name="idle")
    add_backend("acme", kc.Kernel("tuning::accumulate", costing(0.1, add), name="add", priority=1), idle)
    buffer, ones = torch.zeros(4, 100), torch.ones(8).expand(4, 8)
    with pytest.warns(kc.ProfileWarning, match="acme/idle.*'total' after the call"), torch.inference_mode():
        tune(lambda: accumulate(buffer[:, 1:9], ones), path)
    assert buffer.sum() == 32
    assert layouts == {((100, 1), 4, (0, 1))}
    assert chosen(path, accumulate, buffer[:, 1:9], ones) == "acme/add"


@pytest.mark.parametrize("quantized", [False, True])
def test_a_fused_block_is_tuned_for_decoding_at_any_length(quantized, add_backend, costing, path):
    block = reference_kernel(find_op("attention_block")).kernel.fn
    kernels = [kc.Kernel("attention_block", costing(s, block), name=n) for n, s in (("a", 0.1), ("b", 0.01))]
    add_backend("acme", *kernels)
    given = next(each for name, each in samples("attention_block") if name == "tokens 1")
    if quantized:
        given |= {name: kc.quantize(given[name]) for name in ("q_weight", "k_weight", "v_weight", "o_weight")}
    batch, heads, _, dim = given["keys"].shape

    def step(cache, length):
        return given | dict(keys=cache[0, :, :, :length], values=cache[1, :, :, :length])

    def decode(cache):
        for length in range(6, 11):
            kc.ops.attention_block(**step(cache, length))

    cache, expected = torch.zeros(2, 2, batch, heads, 700, dim)
    decode(expected)
    tune(lambda: decode(cache), path)
    assert torch.equal(cache, expected)
    assert {chosen(path, "attention_block", **step(cache, length)) for length in (1, 7, 33, 700)} == {"acme/b"}


def test_a_kernelized_model_is_tuned_for_decoding_at_any_length(add_backend, costing, path):
    transformers = pytest.importorskip("transformers")
    sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4, vocab_size=50)
    model = kc.kernelize(transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, eos_token_id=None)).eval())

    def generate(count):
        return model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=count, do_sample=False)

    expected = generate(40)
    with kc.trace() as trace:
        generate(2)
    kernels = [
        kc.Kernel(op, costing(seconds, reference_kernel(find_op(op)).kernel.fn), name=name)
        for op in {each.op for each in trace.records}
        for name, seconds in (("a", 0.1), ("b", 0.01))
    ]
    add_backend("acme", *kernels)
    tune(lambda: generate(5), path, budget=1e9)
    with kc.use(profile=path, strict=True), kc.trace() as trace:
        assert torch.equal(generate(40), expected)
    assert {(each.backend, each.name) for each in trace.records} == {("acme", "b")}


def test_calls_under_autocast_are_tuned_in_the_dtype_that_kernels_get(add_backend, costing, path):
    def linear(x, weight):
        return (x.float() @ weight.float().T).to(x.dtype)

    add_backend("acme", *(kc.Kernel("linear", costing(s, linear), name=n) for n, s in (("a", 0.1), ("b", 0.01))))
    with torch.autocast("cpu", torch.bfloat16):
        tune(lambda: kc.ops.linear(X, X), path)
        assert chosen(path, "linear", X, X) == "acme/b"
    assert chosen(path, "linear", X, X) is None


def test_weights_are_not_copied_and_only_a_few_calls_are_held(path, monkeypatch):
    copied, copy = [], workload.copy_with_layout
    monkeypatch.setattr(workload, "copy_with_layout", lambda tensor: copied.append(tensor.shape) or copy(tensor))
    storages = []

    def model():
        for _ in range(30):
            weight = torch.nn.Parameter(torch.ones(48, 64), requires_grad=False)
            storages.append(weakref.ref(weight.untyped_storage()))
            kc.ops.linear(X, weight)
        del weight
        assert copied == [X.shape]
        assert sum(each() is not None for each in storages) == 1

    kc.tune(model, path, progress=False)
    assert not any(each() for each in storages)


def test_a_tensor_that_the_workload_frees_is_reported(add_backend, softmax, path):
    add_backend("acme", softmax())

    def sharded():
        x = torch.nn.Parameter(X.clone(), requires_grad=False)
        kc.ops.softmax(x)
        x.untyped_storage().resize_(0)

    with pytest.warns(kc.ProfileWarning, match="leaves out 1 of 1 ranges.*freed"):
        kc.tune(sharded, path, progress=False)


def test_random_state_and_open_traces_are_left_alone(add_backend, softmax, path, monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 1)  # other tests leave some

    def draw():
        return torch.rand(1).item(), np.random.rand(), random.random()

    def seed():
        torch.manual_seed(1), np.random.seed(1), random.seed(1)

    add_backend("acme", softmax(fn=lambda x: draw() and x.softmax(-1)))
    seed()
    expected = draw()
    seed()
    with kc.trace() as trace:
        tune(lambda: kc.ops.softmax(torch.randn(8)), path)
    assert draw() == expected
    assert [each.calls for each in trace.records] == [1]


def test_another_threads_random_numbers_do_not_repeat(add_backend, softmax, path):
    drawn = []

    def draw():
        drawn.extend((torch.rand(1, dtype=torch.float64).item(), np.random.rand(), random.random()))

    with ThreadPoolExecutor(1) as pool:
        add_backend("acme", softmax(fn=lambda x: pool.submit(draw).result() or x.softmax(-1)))
        tune(lambda: kc.ops.softmax(X), path)
    draw()
    assert len(set(drawn)) == len(drawn) > 6


def test_the_budget_goes_to_the_heaviest_calls(add_backend, softmax, costing, path, ran):
    add_backend("acme", softmax("a", costing(1)))
    add_backend("best", softmax("b", costing(0.1)), priority=1)
    small = torch.ones(8)
    with pytest.warns(kc.ProfileWarning, match="leaves out 1 of 2 ranges: the time budget ran out"):
        tune(lambda: [kc.ops.softmax(small), kc.ops.softmax(X)], path, budget=18)
    assert (chosen(path, "softmax", X), chosen(path, "softmax", small)) == ("best/b", None)
    with kc.use(profile=path, strict=True):
        assert ran(kc.ops.softmax, small) == ["acme/a"]


def test_tuning_again_renews_a_profile_that_no_longer_fits_and_is_stable(add_backend, softmax, costing, path, pin):
    plugin = add_backend("gone", softmax())
    pin(kc.ops.softmax, X)
    kc.unregister(plugin)
    add_backend("acme", softmax("a", costing(0.1)), softmax("b", costing(0.01)))
    kc.configure(profile=path, strict=True)
    tune(lambda: kc.ops.softmax(X), path)
    first = path.read_bytes()
    tune(lambda: kc.ops.softmax(X + 1), path)
    assert path.read_bytes() == first
    assert json.loads(first)["devices"][0]["choices"][0]["kernels"] == ["acme/b"]


def test_a_workload_that_fails_leaves_the_old_profile(path):
    path.write_text("old")
    with pytest.raises(ZeroDivisionError):
        kc.tune(lambda: 1 / 0, path)
    assert [each.read_text() for each in path.parent.iterdir()] == ["old"]


def test_bad_input_is_named_before_the_workload_runs(path):
    for name, value in [("fn", 3), ("path", None), ("path", ""), ("budget", -1), ("budget", "9"), ("progress", "no")]:
        with pytest.raises(kc.ArgumentError, match=f"tune: argument '{name}'"):
            kc.tune(**dict(fn=pytest.fail, path=path) | {name: value})
    with pytest.raises(FileNotFoundError, match=r"cannot write the profile.*absent"):
        kc.tune(pytest.fail, path.parent / "absent" / "p.json")
    with pytest.raises(kc.ArgumentError, match="returns a generator"):
        kc.tune(lambda: (kc.ops.softmax(X) for _ in range(2)), path)
    with pytest.warns(kc.ProfileWarning, match="pins nothing"):
        kc.tune(lambda: None, path)


@pytest.mark.parametrize("write", [lambda path: kc.tune(lambda: None, path), lambda path: kc.trace().save(path)])
def test_a_workload_without_calls_does_not_wipe_an_earlier_profile(path, write):
    with kc.trace() as trace:
        kc.ops.softmax(X)
    trace.save(path)
    before = path.read_bytes()
    with pytest.warns(kc.ProfileWarning, match="pins nothing.*is kept"):
        write(path)
    assert path.read_bytes() == before


def test_a_result_that_cannot_be_compared_is_rejected(add_backend, tmp_path):
    add_backend(
        "acme", kc.Kernel("softmax", lambda x, dim: torch.empty_like(x, device="meta"), name="meta"), priority=1
    )
    with pytest.warns(kc.ProfileWarning, match="tune rejected acme/"):
        tuning = kc.tune(lambda: kc.ops.softmax(torch.ones(4, 8)), tmp_path / "profile.json", progress=False)
    assert "acme/meta" in tuning.results[0].rejected


def test_another_reference_backend_does_not_become_the_oracle(add_backend, tmp_path):
    zeros = kc.Kernel("softmax", lambda x, dim: torch.zeros_like(x), name="zeros")
    add_backend("acme", zeros, device_type="any", priority=0, reference=True)
    with pytest.warns(kc.ProfileWarning, match="tune rejected acme/"):
        tuning = kc.tune(lambda: kc.ops.softmax(torch.ones(4, 8)), tmp_path / "profile.json", progress=False)
    assert list(tuning.results[0].rejected) == ["acme/zeros"]
