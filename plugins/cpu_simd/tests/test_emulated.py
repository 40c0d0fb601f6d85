import platform
import shutil

import pytest

SCRIPT = """
    import torch, kernel_core as kc
    from kernel_core.testing import assert_matches
    from kernel_core_cpu_simd._native import variants

    torch.manual_seed(0)
    a, b = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in [(5, 70), (70, 35)])
    a[0], b[:, 0], b[:, 1] = -128, -128, 127
    chosen = {}
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        x, row, table = torch.randn(77, 3).to(dtype).T, torch.randn(77), torch.rand(3, 19)
        calls = dict(rms_norm=(x, row), add_rms_norm=(x, x, row), gated_activation=(x, x, "gelu"),
                     rope=(x, table, table), quantized_matmul=(a, b))
        for op, args in calls.items():
            assert_matches(op, getattr(kc.ops, op)(*args), *args)
            kernel = kc.explain(op, *args).chosen
            chosen[op] = kernel.name if kernel.backend == "cpu_simd" else kernel.backend

    refused = set()
    for op, variant, _, fn in variants:
        try:
            fn()
        except TypeError:  # the CPU is checked before the arguments
            pass
        except RuntimeError as error:
            assert "this CPU cannot run" in str(error)
            refused.add(variant)
    print(chosen.pop("quantized_matmul"), *set(chosen.values()), "refused:", *sorted(refused))
"""


@pytest.mark.emulated
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 Python")
@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="qemu-x86_64 is not installed (Debian: qemu-user)")
@pytest.mark.parametrize(
    ("cpu", "expected"),
    [("Nehalem", "cpu_ref portable refused: avx2 avx512"), ("Haswell", "avx2 avx2 refused: avx512")],
)
def test_an_older_cpu_gets_the_next_kernel_down(run_python, cpu, expected):
    assert run_python(SCRIPT, prefix=["qemu-x86_64", "-cpu", cpu]) == expected
