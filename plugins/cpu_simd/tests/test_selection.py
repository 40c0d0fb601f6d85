import platform
import shutil
from pathlib import Path

import kernel_core_cpu_simd
import pytest
import torch
from kernel_core_cpu_simd import _native

import kernel_core as kc
from kernel_core.testing import assert_matches

x86_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="the x86 variants are built only on x86-64")

HASWELL = {"avx2", "fma3", "f16c"}
SKYLAKE = HASWELL | {"avx512_f", "avx512_bw", "avx512_dq", "avx512_vl"}
INT8 = torch.ones(4, 4, dtype=torch.int8)


def reasons(why):
    return [candidate.reason for candidate in why.candidates if candidate.backend == "cpu_simd"]


@x86_only
@pytest.mark.parametrize(
    ("features", "norm", "matmul"),
    [
        (set(), "portable", None),
        (HASWELL - {"f16c"}, "portable", None),
        (HASWELL, "avx2", "avx2"),
        (SKYLAKE, "avx512", "avx2"),
        (SKYLAKE | {"avx512_vnni"}, "avx512", "avx512"),
    ],
)
def test_the_widest_variant_that_the_cpu_has_is_chosen(features, norm, matmul):
    cpu = kc.Device("cpu", arch="x86_64", features=features)
    assert kc.explain("rms_norm", torch.ones(4), assume=cpu).chosen.name == norm
    chosen = kc.explain("quantized_matmul", INT8, INT8, assume=cpu).chosen
    assert (chosen.name if chosen.backend == "cpu_simd" else None) == matmul


@x86_only
def test_quantized_matmul_falls_back_on_another_architecture():
    why = kc.explain("quantized_matmul", INT8, INT8, assume=kc.Device("cpu", arch="aarch64", features={"neon"}))
    assert why.chosen.backend == "cpu_ref"
    assert ["avx2" in reason for reason in reasons(why)] == [True, True]


@pytest.mark.parametrize(
    ("kwargs", "reason"),
    [
        (dict(a=INT8.double()), "a has dtype float64"),
        (dict(a_scale=torch.rand(4)), "a_scale varies along K"),
        (dict(b_zero=INT8[:, :1]), "b_zero varies along K"),
    ],
)
@x86_only
def test_quantized_matmul_falls_back_on_inputs_that_it_declines(kwargs, reason):
    kwargs = dict(a=INT8, b=INT8) | kwargs
    why = kc.explain("quantized_matmul", **kwargs, assume=kc.Device("cpu", arch="x86_64", features=HASWELL))
    assert why.chosen.backend == "cpu_ref"
    assert any(reason in given for given in reasons(why))
    assert_matches("quantized_matmul", kc.ops.quantized_matmul(**kwargs), **kwargs)


def test_float64_goes_to_the_reference():
    assert kc.explain("rms_norm", torch.ones(4), torch.ones(4).double()).chosen.backend == "cpu_ref"


def test_an_op_with_no_variant_in_this_build_says_so(run_python):
    script = """
        import torch, kernel_core as kc
        from kernel_core_cpu_simd import _native
        _native.variants[:] = [row for row in _native.variants if row[1] == "portable"]
        a = torch.ones(2, 2, dtype=torch.int8)
        assert kc.ops.quantized_matmul(a, a).tolist() == [[2, 2], [2, 2]]
        print([c.reason for c in kc.explain("quantized_matmul", a, a).candidates])
    """
    assert "no kernel for this architecture" in run_python(script)


def test_a_binary_that_will_not_load_is_unavailable_with_the_loaders_message(tmp_path, run_python):
    broken = tmp_path / Path(_native.__file__).name
    shutil.copy(kernel_core_cpu_simd.__file__, broken)
    script = f"""
        import importlib.util, sys, torch, kernel_core as kc, kernel_core_cpu_simd
        name = "kernel_core_cpu_simd._native"
        assert name not in sys.modules

        class BrokenBinary:
            def find_spec(wanted, *rest):
                return importlib.util.spec_from_file_location(name, {str(broken)!r}) if wanted == name else None

        sys.meta_path.insert(0, BrokenBinary)
        assert kc.ops.rms_norm(torch.ones(2), eps=0).tolist() == [1, 1]
        print([(b.available, b.reason) for b in kc.backends() if b.name == "cpu_simd"])
    """
    output = run_python(script)
    assert output.startswith("[(False, ")
    assert str(broken) in output
