"""A kernel that tuning finds wrong never runs under that profile."""

import json
import pickle

import pytest
import torch

import kernel_core as kc

X, OTHER = torch.randn(4, 64, generator=torch.Generator().manual_seed(0)), torch.ones(700, 3, dtype=torch.float64)


def tune(path, fn=lambda: kc.ops.softmax(X)):
    with pytest.warns(kc.ProfileWarning, match="rejected acme/wrong for softmax"):
        kc.tune(fn, path, progress=False)


@pytest.fixture(autouse=True)
def _tuned(add_backend, softmax, path):
    wrong = softmax("wrong", lambda x: x.softmax(-1) * (1 + (x.shape == X.shape)), differentiable=True)
    add_backend("acme", wrong, kc.Kernel("rms_norm", lambda x: x, name="wrong"))
    tune(path)


@pytest.mark.parametrize("settings", [{}, {"strict": True}, {"prefer": "acme"}])
@pytest.mark.filterwarnings("error")
def test_at_no_size_dtype_or_rank(settings, path, ran):
    with kc.use(profile=path, **settings):
        for x in (X, OTHER, X[0].clone().requires_grad_()):
            assert ran(kc.ops.softmax, x) == ["cpu_ref/torch"]
    assert ran(kc.ops.softmax, OTHER) == ["acme/wrong"]


def test_naming_it_is_an_error_that_gives_the_fault(path):
    with kc.use(profile=path), pytest.raises(kc.NoKernelError, match=r"rejected by the profile.*values are wrong"):
        kc.ops.softmax(OTHER, backend="acme")


def test_a_kernel_of_that_name_for_another_op_still_runs(path, ran):
    with kc.use(profile=path):
        assert ran(kc.ops.rms_norm, X) == ["acme/wrong"]


def test_tuning_again_on_calls_that_hide_the_fault_does_not_clear_it(path, ran):
    tune(path, lambda: kc.ops.softmax(OTHER))
    with kc.use(profile=path):
        assert ran(kc.ops.softmax, OTHER) == ["cpu_ref/torch"]


def test_a_trace_made_under_the_profile_rejects_it_too(path, tmp_path, ran):
    with kc.use(profile=path), kc.trace() as trace:
        kc.ops.softmax(X)
    trace.save(tmp_path / "pinned.json")
    with kc.use(profile=tmp_path / "pinned.json"):
        assert ran(kc.ops.softmax, OTHER) == ["cpu_ref/torch"]


def test_so_does_a_pickled_scope(path, ran):
    with pickle.loads(pickle.dumps(kc.use(profile=path))):
        assert ran(kc.ops.softmax, OTHER) == ["cpu_ref/torch"]


def test_only_a_profile_that_rejects_a_kernel_is_closed_to_readers_of_version_1(path, tmp_path):
    kc.tune(kc.use(disable="acme")(lambda: kc.ops.softmax(X)), tmp_path / "clean.json", progress=False)
    assert [json.loads(each.read_text())["version"] for each in (path, tmp_path / "clean.json")] == [2, 1]


@pytest.mark.parametrize(
    ("right", "typo", "message"),
    [
        ('"rejected"', '"rejectd"', "'rejectd'.*Did you mean \"rejected\""),
        ('"softmax": {', '"sofmax": {', "a key of rejected is 'sofmax'.*Did you mean 'softmax'"),
        ('"acme/wrong"', '"acme"', "rejected.softmax has the key 'acme'"),
        ('"acme/wrong"', '"acme/wrng"', "rejected.softmax names the kernel 'acme/wrng'.*Did you mean 'acme/wrong'"),
    ],
)
@pytest.mark.filterwarnings("error::kernel_core.ProfileWarning")
def test_a_typo_in_a_rejection_is_named(right, typo, message, path):
    path.write_text(path.read_text().replace(right, typo))
    with pytest.raises((kc.ArgumentError, kc.ProfileWarning), match=message), kc.use(profile=path):
        kc.ops.softmax(OTHER)
