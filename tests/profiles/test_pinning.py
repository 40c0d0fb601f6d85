import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import kernel_core as kc
from kernel_core._cli import main

X = torch.ones(4, 64)
UNLISTED = torch.ones(500, 64)
pytestmark = pytest.mark.filterwarnings("error::kernel_core.ProfileWarning")


@pytest.fixture
def acme(add_backend, softmax, pin):
    """A plugin whose kernel the profile pins for X."""
    plugin = add_backend("acme", softmax(), version="1.0")
    pin(kc.ops.softmax, X)
    return plugin


def edit(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def test_a_new_plugin_gets_only_unlisted_calls_and_none_when_strict(acme, add_backend, softmax, path, ran):
    add_backend("newcomer", softmax(), kc.Kernel("rms_norm", lambda x: x), priority=99)
    calls = [(kc.ops.softmax, X), (kc.ops.softmax, UNLISTED), (kc.ops.rms_norm, X)]
    with kc.use(profile=path):
        assert [ran(*call) for call in calls] == [["acme/k"], ["newcomer/k"], ["newcomer/lambda"]]
    with kc.use(profile=path, strict=True):
        assert [ran(*call) for call in calls] == [["acme/k"], ["acme/k"], ["cpu_ref/torch"]]
        assert "newcomer/k     not recorded in the profile" in str(kc.explain("softmax", UNLISTED))
        with kc.use(profile=False):
            assert ran(kc.ops.softmax, X) == ["newcomer/k"]


def test_a_broken_new_plugin_makes_no_strict_call_a_fallback(acme, add_backend, path, ran):
    add_backend("newcomer", unavailable="no driver")
    with kc.use(profile=path, strict=True):
        assert ran(kc.ops.rms_norm, X) == ["cpu_ref/torch"]


MISFITS = {
    "removed": (None, "pins acme/k, whose backend is not installed"),
    "renamed": (dict(name="k2"), "pins acme/k, which its backend lacks"),
    "other hardware": (dict(features=["warp_drive"]), "pins acme/k, which needs warp_drive"),
    "declines": (dict(dtypes=[torch.float16]), r"pins acme/k, which cannot run this call \(x has dtype float32"),
    "unavailable": (dict(unavailable="no driver"), r"pins acme/k, whose backend cannot serve \(no driver"),
}


@pytest.mark.parametrize("misfit", MISFITS)
def test_a_choice_that_no_longer_fits_warns_once_or_raises(misfit, acme, add_backend, softmax, path, ran):
    limits, message = MISFITS[misfit]
    with kc.use(profile=path, strict=True):
        kc.ops.softmax(X)  # cached
        kc.unregister(acme)
        if limits:
            add_backend("acme", **limits) if misfit == "unavailable" else add_backend("acme", softmax(**limits))
        with pytest.raises(kc.NoKernelError, match=f"profile.json no longer fits: it {message}"):
            kc.ops.softmax(X)
        assert kc.explain("softmax", X).chosen is None
    with kc.use(profile=path):
        why = kc.explain("softmax", X)
        assert why.profile is None
        assert why.misfit in str(why)
        with pytest.warns(kc.ProfileWarning, match=message) as caught:
            assert ran(kc.ops.softmax, X) == ran(kc.ops.softmax, x=X) == [why.chosen.id]
    assert [each.filename for each in caught if each.category is kc.ProfileWarning] == [ran.__code__.co_filename]


def test_unlisted_calls_raise_too_without_a_pinned_backend(acme, path):
    kc.unregister(acme)
    with kc.use(profile=path, strict=True), pytest.raises(kc.NoKernelError, match="acme, which is not installed"):
        kc.ops.softmax(UNLISTED)


def test_a_pinned_kernel_that_turns_out_unavailable_raises_when_strict(acme, add_backend, softmax, path):
    def no_compiler(x):
        raise kc.KernelUnavailable("no compiler")

    kc.unregister(acme)
    add_backend("acme", softmax(fn=no_compiler), softmax("other"))
    with kc.use(profile=path, strict=True), pytest.raises(kc.NoKernelError, match=r"no longer fits.*no compiler"):
        kc.ops.softmax(X)


def test_another_size_that_the_pinned_kernel_never_took_is_an_unlisted_call(add_backend, softmax, pin, path, ran):
    add_backend("acme", softmax("even", accepts=lambda call: call["x"].shape[1] % 2 == 0), softmax("odd"))
    pin(kc.ops.softmax, X)
    with kc.use(profile=path, strict=True):
        assert ran(kc.ops.softmax, torch.ones(4, 63)) == ["acme/odd"]


def test_a_kernel_that_has_dropped_the_dtype_is_a_misfit_at_every_size(acme, add_backend, softmax, path):
    kc.unregister(acme)
    add_backend("acme", softmax(dtypes=[torch.float16]), softmax("other"))
    with kc.use(profile=path, strict=True), pytest.raises(kc.NoKernelError, match="no longer fits: it pins acme/k"):
        kc.ops.softmax(torch.ones(4, 63))


def test_the_pinned_call_at_another_alignment_is_an_unlisted_call(add_backend, softmax, pin, path, ran):
    add_backend("acme", softmax("aligned", alignment=64, priority=1), softmax("any"))
    pin(kc.ops.softmax, X)
    with kc.use(profile=path, strict=True):
        assert ran(kc.ops.softmax, torch.ones(257)[1:].view(4, 64)) == ["acme/any"]


def test_compiled_code_is_traced_and_obeys_the_profile_it_is_called_in(add_backend, softmax, pin, path, ran):
    compiled = torch.compile(lambda x: kc.ops.softmax(x), fullgraph=True, backend="aot_eager")
    add_backend("acme", softmax())
    pin(compiled, X)
    add_backend("newcomer", softmax(), priority=99)
    assert ran(compiled, X) == ["newcomer/k"]
    with kc.use(profile=path):
        assert ran(compiled, X) == ["acme/k"]


def test_other_hardware_or_another_version_warns_and_keeps_the_choice(acme, add_backend, softmax, path, ran):
    kc.unregister(acme)
    add_backend("acme", softmax(), softmax("new", priority=1), version="2.0")
    edit(path, lambda document: document["devices"][0].update(hardware="Z80"))
    with kc.use(profile=path, strict=True), pytest.warns(kc.ProfileWarning, match=r"made on Z80.*acme 1\.0, and 2\.0"):
        assert ran(kc.ops.softmax, X) == ["acme/k"]


def test_each_model_of_device_has_its_own_choices(acme, add_backend, softmax, path):
    add_backend("gpu", softmax("old"), softmax("new"), softmax("default", priority=1), device_type="cuda")

    def add_cards(document):
        [choice] = document["devices"][0]["choices"]
        document["backends"]["gpu"] = None
        for arch, kernel in (("sm_80", "gpu/old"), ("sm_90", "gpu/new")):
            choices = [choice | {"kernels": [kernel]}]
            document["devices"].append({"type": "cuda", "hardware": f"nvidia {arch}", "choices": choices})

    edit(path, add_cards)
    with kc.use(profile=path):
        cards = [kc.Device("cuda", 1, vendor="nvidia", arch=arch) for arch in ("sm_90", "sm_80")]
        assert [kc.explain("softmax", X, assume=card).chosen.name for card in cards] == ["new", "old"]
        assert kc.explain("softmax", X).chosen.id == "acme/k"


@pytest.mark.parametrize("installed", [True, False])
def test_scoped_kernels_prefer_and_backend_rank_above_a_profile(installed, acme, softmax, path, ran):
    if not installed:
        kc.unregister(acme)
    with kc.use(profile=path, strict=True):
        assert ran(kc.ops.softmax, X, backend="cpu_ref") == ["cpu_ref/torch"]
        for inner, expected in [(dict(prefer="cpu_ref"), "cpu_ref/torch"), (dict(kernels=softmax()), "scope/k")]:
            with kc.use(**inner):
                assert ran(kc.ops.softmax, X) == [expected]
                assert kc.explain("softmax", X).profile is None


def test_a_profile_chooses_among_the_kernels_of_a_preferred_backend(acme, add_backend, softmax, path, ran):
    kc.unregister(acme)
    add_backend("acme", softmax(), softmax("new", priority=1))
    with kc.use(profile=path, prefer="acme"):
        assert ran(kc.ops.softmax, X) == ran(kc.ops.softmax, X, backend="cpu") == ["acme/k"]


def test_disabling_the_pinned_backend_is_a_misfit(acme, path):
    with kc.use(profile=path, strict=True, disable="acme"), pytest.raises(kc.NoKernelError, match="which is disabled"):
        kc.ops.softmax(X)


def test_a_workload_with_scopes_of_its_own_replays(add_backend, softmax, pin, path, ran):
    add_backend("acme", softmax())

    def workload():
        with kc.use(disable="acme"):
            first = ran(kc.ops.softmax, X)
        with kc.use(kernels=softmax()):
            second = ran(kc.ops.softmax, X)
        return first + second + ran(kc.ops.softmax, X, backend="cpu_ref") + ran(kc.ops.softmax, X)

    pin(workload)
    with kc.use(profile=path, strict=True):
        assert workload() == ["cpu_ref/torch", "scope/k", "cpu_ref/torch", "acme/k"]


def test_a_pinned_reference_is_no_fallback(add_backend, softmax, pin, path, ran):
    add_backend("acme", softmax())
    x = torch.ones(4, 64, requires_grad=True)
    pin(kc.ops.softmax, x)
    with kc.use(profile=path, strict=True):
        assert ran(kc.ops.softmax, x) == ["cpu_ref/torch"]
        assert kc.explain("softmax", X).profile is None


def test_calls_that_only_the_reference_can_serve_are_neither_pinned_nor_misfits(add_backend, softmax, pin, path):
    add_backend("acme", softmax())
    pin(lambda: [torch.vmap(kc.ops.softmax)(X[None]), kc.ops.softmax(X.to("meta")), kc.ops.softmax(X)])
    [device] = json.loads(path.read_text())["devices"]
    assert [each["kernels"] for each in device["choices"]] == [["acme/k"]]
    with kc.use(profile=path, strict=True):
        assert torch.vmap(kc.ops.softmax)(X[None]).shape == (1, 4, 64)


def test_explain_and_its_command_say_that_the_profile_decided(acme, path, capsys):
    kc.configure(profile=path)
    with ThreadPoolExecutor(1) as pool:
        why = pool.submit(kc.explain, "softmax", X).result()
    assert why.profile == why.to_dict()["profile"] == str(path)
    assert f"-> acme/k         chosen by the profile {path}" in str(why)
    assert kc.explain("softmax", UNLISTED).profile is None
    assert main(["explain", "softmax", "x=4x64"]) == 0
    assert "chosen by the profile" in capsys.readouterr().out
    kc.configure(profile=None)
    assert kc.explain("softmax", X).profile is None


def test_entering_a_profile_again_finds_its_cached_calls_until_the_file_changes(add_backend, softmax, pin, path):
    asked = []
    add_backend("acme", softmax(accepts=asked.append))
    pin(kc.ops.softmax, X)
    for _ in range(3):
        with kc.use(profile=path):
            kc.ops.softmax(X)
    assert len(asked) == 2
    saved = pickle.dumps(kc.use(profile=path))
    pin(kc.ops.softmax, X, backend="cpu_ref")
    with kc.use(profile=path):
        assert kc.explain("softmax", X).chosen.backend == "cpu_ref"
    with pickle.loads(saved):
        assert kc.explain("softmax", X).chosen.backend == "acme"


def attend(queries, keys, capacity=None):
    cache = kc.TensorSpec((1, 2, keys, 8), (16 * (capacity or keys), 8 * (capacity or keys), 8, 1))
    return kc.explain("attention", kc.TensorSpec((1, 2, queries, 8)), cache, cache, causal=True)


def test_decoding_is_served_at_any_length_from_a_small_file(pin, path):
    cache = torch.ones(1, 2, 1024, 8)

    def generate():
        for prompt, end in ((5, 70), (300, 310)):
            for queries, keys in [(prompt, prompt), *((1, each) for each in range(prompt + 1, end))]:
                kc.ops.attention(cache[:, :, :queries], cache[:, :, :keys], cache[:, :, :keys], causal=True)

    pin(generate)
    assert len(json.loads(path.read_text())["devices"][0]["choices"]) == 8
    with kc.use(profile=path):
        assert all(attend(1, keys, room).profile for keys in (1, 2, 69, 200, 512, 10**6) for room in (None, 10**7))
        assert attend(7, 7).profile
        assert not attend(100, 100).profile  # prompts did not grow a step at a time


_RUNS = st.lists(
    st.tuples(st.integers(0, 20), st.integers(0, 20), st.sampled_from([(1, 0), (0, 1), (1, 1), (0, 0)])),
    min_size=1,
    max_size=8,
)


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(_RUNS)
def test_every_traced_call_gets_its_kernel_again_whatever_is_installed(add_backend, softmax, pin, path, ran, runs):
    def multiple(of, dim):
        return softmax(f"of_{of}", accepts=lambda call: call["x"].shape[dim] % of == 0, priority=of)

    def workload():
        shapes = [(rows + n * down, columns + n * across) for rows, columns, (down, across) in runs for n in range(4)]
        return [ran(kc.ops.softmax, torch.ones(shape)) for shape in shapes]

    acme = add_backend("acme", multiple(2, 0), multiple(3, 1), multiple(5, 0))
    before = workload()
    pin(workload)
    newcomer = add_backend("newcomer", softmax(), priority=99)
    try:
        with kc.use(profile=path, strict=True):
            assert workload() == before
    finally:
        kc.unregister(acme), kc.unregister(newcomer)


def test_a_profile_outlives_an_ops_gaining_a_parameter(pin, path):
    @kc.define_op("pinning::first")
    def first(xs: list[torch.Tensor], count: int, mode: str = "a") -> torch.Tensor:
        return xs[0] * count

    @kc.define_op("pinning::later")
    def later(xs: list[torch.Tensor], count: int, mode: str = "a", gain: float = 1.0) -> torch.Tensor:
        return xs[0] * count * gain

    pin(first, [X] * 11, 5, mode="b[1], 2..3")
    path.write_text(path.read_text().replace("pinning::first", "pinning::later"))
    with kc.use(profile=path, strict=True):
        assert kc.explain(later, [X] * 11, 8, mode="b[1], 2..3").profile
        assert not kc.explain(later, [X] * 11, 9, mode="b[1], 2..3").profile
        assert not kc.explain(later, [X] * 11, 8).profile


PLUGIN = """
    import kernel_core as kc

    @kc.hookimpl
    def provides_backend():
        return kc.Backend("{0}", "cpu", priority={1})

    @kc.hookimpl
    def kernel_for_op(op):
        return [kc.Kernel("softmax", lambda x: x.softmax(-1), name="k")]
"""
PROGRAM = """
    import sys, torch, kernel_core as kc
    for rows in (4, 500):
        try:
            with kc.trace() as trace:
                kc.ops.softmax(torch.ones(rows, 64))
            print(trace.records[0].backend)
        except kc.NoKernelError as error:
            print("not installed" in str(error))
    assert "kernel_core._measure" not in sys.modules
"""


def test_installed_plugins_under_the_environments_strict_profile(acme, add_distribution, run_python, path, tmp_path):
    add_distribution("acme", PLUGIN.format("acme", 50))
    add_distribution("newcomer", PLUGIN.format("newcomer", 99))
    variables = dict(KERNEL_CORE_PROFILE=f' "{path}" ', KERNEL_CORE_STRICT="1")
    assert run_python(PROGRAM, **variables).split() == ["acme", "acme"]
    (tmp_path / "acme_kernels-1.0.dist-info" / "entry_points.txt").unlink()
    assert run_python(PROGRAM, **variables).split() == ["True", "True"]
