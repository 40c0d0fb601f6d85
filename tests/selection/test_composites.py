import json
import time

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.testing import assert_close

import kernel_core as kc
from kernel_core._selection.parts import _Rehearsal
from kernel_core.testing import assert_matches, samples


@kc.define_op("fusing::norm_linear", composite=True)
def norm_linear(x: Tensor, gain: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    return kc.ops.linear(kc.ops.rms_norm(x, gain, eps), weight)


@kc.define_op("fusing::twice", composite=True)
def twice(x: Tensor, gain: Tensor, weight: Tensor) -> Tensor:
    return 2 * norm_linear(x, gain, weight)


def norm(x, weight=None, eps=1e-6):
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def fused(x, gain, weight, eps=1e-6):
    return norm(x, gain, eps) @ weight.T


CALL = torch.randn(3, 8), torch.randn(8), torch.randn(5, 8)
NORM, FUSED = kc.Kernel("rms_norm", norm), kc.Kernel(norm_linear, fused)


@pytest.fixture
def way():
    """Makes a call, and gives the backend of each op that ran. What ran must be what `explain` says."""

    def run(*call, op=norm_linear, **options):
        call = call or CALL
        with kc.trace() as trace:
            result = op(*call, **options)
        ran = {each.op.rpartition(":")[2]: each.backend for each in trace.records}
        assert kc.explain(op, *call, **options).chosen.backend == trace.records[-1].backend
        assert torch.equal(op(*call, **options), result)
        return ran

    return run


def test_without_a_fused_kernel_the_parts_run_and_that_is_no_fallback(way):
    with kc.use(strict=True):
        assert way() == {"rms_norm": "cpu_simd", "linear": "cpu_simd", "norm_linear": "parts"}
        why = kc.explain(norm_linear, *CALL)
    assert (why.chosen.id, why.fallback) == ("parts", None)
    assert "-> parts" in str(why)
    assert_close(norm_linear(*CALL), fused(*CALL))


@pytest.mark.parametrize(("priority", "winner"), [(11, "acme"), (10, "acme"), (9, "parts")])
def test_the_parts_rank_by_backend_priority_and_lose_a_tie(add_backend, way, priority, winner):
    add_backend("acme", FUSED, priority=priority)
    assert way()["norm_linear"] == winner


def test_a_kernel_behind_the_parts_runs_only_when_it_outranks_them_or_they_cannot(add_backend, way):
    untuned = kc.Kernel(norm_linear, fused, behind_parts=True)
    add_backend("acme", untuned, NORM, kc.Kernel("linear", lambda x, weight: x @ weight.T))
    unfused = {"rms_norm": "acme", "linear": "acme", "norm_linear": "parts"}
    assert way() == way(backend="acme") == unfused
    assert way(backend="acme/fused") == {"norm_linear": "acme"}
    with kc.use(prefer="acme"):
        assert way() == unfused
    for settings in (dict(prefer="acme/fused"), dict(disable="parts"), dict(kernels=[untuned])):
        with kc.use(**settings):
            assert list(way().values()) == ["scope" if "kernels" in settings else "acme"]


def test_a_kernel_behind_the_parts_is_tuned_and_can_be_pinned(add_backend, way, tmp_path):
    add_backend("acme", kc.Kernel(norm_linear, fused, behind_parts=True), NORM)
    results = kc.tune(lambda: norm_linear(*CALL), tmp_path / "tuned.json", progress=False).results
    assert any({"parts", "acme/fused"} <= each.seconds.keys() for each in results)
    with kc.trace() as trace:
        kc.ops.rms_norm(*CALL[:2])
        norm_linear(*CALL, backend="acme/fused")
    trace.save(tmp_path / "pinned.json")
    with kc.use(profile=tmp_path / "pinned.json", strict=True):
        assert way() == {"norm_linear": "acme"}


def test_kernel_priority_does_not_count(add_backend, way):
    add_backend("acme", FUSED, kc.Kernel("rms_norm", norm, priority=99))
    assert way() == {"norm_linear": "acme"}


def test_a_higher_kernel_unfuses_only_the_calls_that_it_takes(add_backend, way):
    add_backend("acme", FUSED)
    add_backend("better", kc.Kernel("rms_norm", norm, accepts=lambda call: call["x"].shape[0] > 4), priority=60)
    for rows in (3, 5, 4, 6):
        ran = way(torch.randn(rows, 8), *CALL[1:])
        assert (ran["norm_linear"], ran.get("rms_norm")) == (("parts", "better") if rows > 4 else ("acme", None))


def test_a_packing_kernel_unfuses_calls_with_a_frozen_weight(add_backend, way):
    add_backend("acme", FUSED)
    add_backend("better", kc.Kernel("linear", lambda x, weight: x @ weight, prepare={"weight": torch.t}), priority=60)
    assert way() == {"norm_linear": "acme"}
    assert way(*CALL[:2], kc.freeze(CALL[2]))["linear"] == "better"
    assert_close(norm_linear(*map(kc.freeze, CALL)), fused(*CALL))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (dict(kernels=[NORM]), "parts"),
        (dict(kernels=[NORM, FUSED]), "scope"),
        (dict(kernels=[kc.Kernel("softmax", lambda x: x)]), "acme"),
        (dict(kernels=[kc.Kernel("rms_norm", norm, dtypes=[torch.half])]), "acme"),
        (dict(prefer="cpu_simd"), "parts"),
        (dict(prefer=["acme", "cpu_simd"]), "acme"),
        (dict(prefer={"rms_norm": "cpu_ref"}), "parts"),
        (dict(prefer={"rms_norm": "cpu_ref", norm_linear: "acme"}), "acme"),
        (dict(prefer={"softmax": "cpu_ref"}), "acme"),
        (dict(prefer="parts"), "parts"),
        (dict(prefer="reference"), "reference"),
        (dict(disable={"rms_norm": "acme"}), "parts"),
        (dict(disable={"rms_norm": "cpu_simd"}), "acme"),
        (dict(only={"linear": "cpu_ref"}), "parts"),
        (dict(only="cpu_simd"), "parts"),
        (dict(kernels=[NORM], disable="parts"), "acme"),
        (dict(kernels=[NORM], only={norm_linear: "acme"}), "acme"),
    ],
)
def test_settings_for_a_part_are_never_bypassed(add_backend, way, settings, expected):
    add_backend("acme", FUSED)
    with kc.use(**settings):
        assert way()["norm_linear"] == expected


def test_the_inner_of_two_scopes_decides(add_backend, way):
    add_backend("acme", FUSED)
    with kc.use(kernels=[FUSED]), kc.use(kernels=[NORM]):
        assert way()["rms_norm"] == "scope"
    with kc.use(prefer="acme"), kc.use(prefer={"rms_norm": "cpu_ref"}):
        assert way()["rms_norm"] == "cpu_ref"
    with kc.use(prefer={"rms_norm": "cpu_ref"}), kc.use(prefer="acme"):
        assert way() == {"norm_linear": "acme"}


def test_a_kernel_deep_inside_unfuses_all_that_contains_it(add_backend, way):
    add_backend("acme", FUSED, kc.Kernel(twice, lambda x, gain, weight: 2 * fused(x, gain, weight)))
    assert way(op=twice) == {"twice": "acme"}
    with kc.use(kernels=[NORM]):
        assert way(op=twice) == {"rms_norm": "scope", "linear": "cpu_simd", "norm_linear": "parts", "twice": "parts"}


def test_backend_holds_for_the_parts_but_not_for_what_their_kernels_call(add_backend, way):
    add_backend("acme", kc.Kernel("rms_norm", lambda x, weight, eps: norm(x, weight, eps) * kc.ops.softmax(x[:, :1])))
    assert way(backend=["acme", "cpu_ref"]) == dict(
        softmax="cpu_simd", rms_norm="acme", linear="cpu_ref", norm_linear="parts"
    )
    assert way(backend="cpu_simd")["rms_norm"] == "cpu_simd"
    assert way(backend=["parts", "cpu_ref"])["rms_norm"] == "cpu_ref"
    assert way(backend="parts")["rms_norm"] == "acme"
    with pytest.raises(kc.NoKernelError, match="no kernel can run linear"):
        norm_linear(*CALL, backend="acme")
    assert "no kernel can run its linear" in kc.explain(norm_linear, *CALL, backend="acme").candidates[0].reason


def test_a_kernels_id_means_that_kernel():
    _, given = next(each for each in samples("mlp_block", torch.float64) if each[0] == "gelu")
    with pytest.raises(kc.NoKernelError):
        kc.ops.mlp_block(**given, backend="cpu_simd/portable")
    assert kc.explain("mlp_block", **given, backend="cpu_ref/torch").chosen.id == "cpu_ref/torch"


def test_strict_mode_holds_the_parts_and_lets_a_lower_fused_kernel_serve(add_backend, way):
    wide = [each.double() for each in CALL]
    with kc.use(strict=True), pytest.raises(kc.NoKernelError, match=r"(?s)rms_norm.*strict mode forbids"):
        norm_linear(*wide)
    with kc.use(strict=True):
        assert kc.explain(norm_linear, *wide).chosen is None
    add_backend("acme", FUSED)
    add_backend("better", NORM, priority=60)
    with kc.use(strict=True):
        assert way(*wide) == {"norm_linear": "acme"}
        with kc.use(kernels=[NORM]), pytest.raises(kc.NoKernelError, match="would bypass the scoped kernel"):
            norm_linear(*wide)


def test_the_oracle_uses_the_references():
    with kc.use(kernels=[kc.Kernel("rms_norm", lambda x, weight, eps: x)], disable="cpu_ref"):
        assert_matches(twice, 2 * fused(*CALL), *CALL)
    with kc.use(kernels=[kc.Kernel("rms_norm", lambda x, weight, eps: x)]):
        assert_close(twice(*CALL, backend="reference"), 2 * fused(*CALL))


def test_gradients_transforms_and_autocast_pass_through_the_parts(add_backend):
    add_backend("acme", kc.Kernel(norm_linear, lambda x, gain, weight: None))
    assert torch.autograd.gradcheck(norm_linear, [each.double().requires_grad_() for each in CALL])
    assert_close(torch.vmap(lambda x: norm_linear(x, *CALL[1:]))(CALL[0]), fused(*CALL))
    with torch.autocast("cpu"):
        assert norm_linear(*CALL).dtype == torch.bfloat16


def test_a_body_may_branch_on_sizes_or_on_values(add_backend, way):
    @kc.define_op("fusing::wide_only", composite=True)
    def wide_only(x: Tensor) -> Tensor:
        return kc.ops.rms_norm(x) if x.shape[-1] > 4 else kc.ops.softmax(x)

    @kc.define_op("fusing::if_large", composite=True)
    def if_large(x: Tensor) -> Tensor:
        return kc.ops.rms_norm(x) if x.sum().item() > 1 else x.clone()

    add_backend("acme", kc.Kernel(wide_only, lambda x: x), kc.Kernel(if_large, lambda x: x))
    assert way(torch.ones(8), op=if_large) == {"if_large": "acme"}
    with kc.use(kernels=[NORM]):
        assert [way(torch.ones(n), op=wide_only)["wide_only"] for n in (3, 8, 4)] == ["acme", "parts", "acme"]
        assert way(torch.ones(8), op=if_large)["rms_norm"] == "scope"


def test_a_hook_that_raises_for_a_part_is_not_hidden(add_backend):
    add_backend("acme", FUSED)
    with kc.use(kernels=[kc.Kernel("rms_norm", norm, accepts=lambda call: 1 / 0)]), pytest.raises(ZeroDivisionError):
        norm_linear(*CALL)


def test_a_profile_pins_the_parts_or_the_fused_kernel(add_backend, way, tmp_path):
    add_backend("acme", FUSED)
    for backend in ("parts", "acme"):
        with kc.trace() as trace:
            norm_linear(*CALL, backend=backend)
        trace.save(tmp_path / backend)
    assert "parts" not in json.loads((tmp_path / "parts").read_text())["backends"]
    with kc.use(profile=tmp_path / "parts", strict=True):
        assert way()["norm_linear"] == "parts"
        assert kc.explain(norm_linear, *CALL).profile
    add_backend("better", NORM, priority=60)
    with kc.use(profile=tmp_path / "acme", strict=True):
        assert way() == {"norm_linear": "acme"}
        with kc.use(kernels=[NORM], strict=False):
            assert way()["rms_norm"] == "scope"


def test_tune_times_the_parts_beside_the_fused_kernels(add_backend, tmp_path):
    add_backend("acme", FUSED)
    (result,) = kc.tune(lambda: norm_linear(*CALL), tmp_path / "profile.json", progress=False).results
    assert {"parts", "acme/fused"} <= result.seconds.keys()
    assert not result.rejected


@pytest.mark.parametrize("op", ["attention_block", "mlp_block"])
def test_the_blocks_are_composites(op):
    for name, given in list(samples(op))[::7]:
        assert_matches(op, getattr(kc.ops, op)(**given, backend="parts"), **given)
        with kc.use(kernels=[kc.Kernel("rms_norm", norm)]):
            assert kc.explain(op, **given).chosen.id == "parts", name


def test_a_part_is_found_behind_a_test_of_the_device_and_within_a_plain_op(add_backend, way):
    @kc.define_op("fusing::plain_norm")
    def plain_norm(x: Tensor) -> Tensor:
        return kc.ops.rms_norm(x)

    @kc.define_op("fusing::indirect", composite=True)
    def indirect(x: Tensor) -> Tensor:
        return plain_norm(x)

    @kc.define_op("fusing::on_the_cpu", composite=True)
    def on_the_cpu(x: Tensor) -> Tensor:
        return kc.ops.rms_norm(x) if x.device.type == "cpu" else x.clone()

    add_backend("acme", *[kc.Kernel(op, lambda x: x) for op in (indirect, on_the_cpu)])
    with kc.use(kernels=[NORM]):
        for op in (indirect, on_the_cpu):
            with kc.trace() as trace, torch.device("cpu"):
                kc.explain(op, CALL[0])
            assert not trace.records
            assert way(CALL[0], op=op)["rms_norm"] == "scope"


def test_tuned_parts_keep_their_backends_and_are_not_blamed_for_a_kernel(add_backend, way, tmp_path):
    add_backend("acme", kc.Kernel(norm_linear, lambda x, gain, weight: time.sleep(0.01) or fused(x, gain, weight)))
    kc.tune(lambda: norm_linear(*CALL), path := tmp_path / "profile.json", progress=False)
    with kc.use(profile=path, strict=True):
        assert "acme" not in way().values()
    assert "cpu_simd" in json.loads(path.read_text())["backends"]
    add_backend("wrong", kc.Kernel("rms_norm", lambda x, weight, eps: x + 1), priority=60)
    with pytest.warns(kc.ProfileWarning), kc.trace(threads=True) as trace:
        kc.tune(lambda: norm_linear(*CALL), path, progress=False)
    assert list(json.loads(path.read_text())["rejected"]) == ["rms_norm"]
    assert {each.calls for each in trace.records} == {1}


def decoding(totals, *, frozen=False):
    """The backend of attention_block at each length of the cache."""
    given = dict(samples("attention_block"))["SmolLM2-135M decode"]
    given["o_weight"] = kc.freeze(given["o_weight"]) if frozen else given["o_weight"]
    ran = []
    for total in totals:
        with kc.trace() as trace:
            kc.ops.attention_block(**given | {name: given[name][:, :, :total] for name in ("keys", "values")})
        ran.append(trace.records[-1].backend)
    return ran


def test_a_packing_backend_costs_decoding_one_rehearsal_and_none_without_a_frozen_weight(add_backend, monkeypatch):
    rehearsals, run = [], _Rehearsal.run
    monkeypatch.setattr(_Rehearsal, "run", lambda self, *given: rehearsals.append(self) or run(self, *given))
    declining = kc.Kernel("linear", lambda x, weight: x @ weight, prepare={"weight": torch.t}, accepts=lambda _: False)
    add_backend("better", declining)
    assert decoding(range(5, 9)) == ["cpu_simd"] * 4
    assert not rehearsals
    assert decoding(range(5, 9), frozen=True) == ["cpu_simd"] * 4
    assert len(rehearsals) == 1


def test_a_rehearsal_that_is_reused_still_follows_the_caches_length_and_the_scope(add_backend):
    def attend(q, k, v, *, causal=False):
        return kc.ops.attention(q, k, v, causal=causal, backend="cpu_ref")

    add_backend("better", kc.Kernel("attention", attend, accepts=lambda call: call["k"].shape[2] in (6, 7)))
    assert decoding(range(5, 9)) == ["cpu_simd", "parts", "parts", "cpu_simd"]
    with kc.use(kernels=[NORM]):
        assert decoding([9]) == ["parts"]


def test_a_growing_argument_is_ranked_anew_without_running_the_body_again(add_backend):
    runs = []

    @kc.define_op("fusing::growing", composite=True, growing={"cache": 0})
    def growing(x: Tensor, cache: Tensor) -> Tensor:
        runs.append(1)
        return kc.ops.linear(kc.ops.rms_norm(x), cache)

    add_backend("acme", kc.Kernel(growing, lambda x, cache: x))
    long_only = kc.Kernel("linear", lambda x, weight: x, accepts=lambda call: call["weight"].shape[0] > 4)
    add_backend("better", long_only, priority=60)
    chosen = [kc.explain(growing, CALL[0], torch.ones(rows, 8)).chosen.backend for rows in range(3, 7)]
    assert (chosen, runs) == (["acme", "acme", "parts", "parts"], [1])
