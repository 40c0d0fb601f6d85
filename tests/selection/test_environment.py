import pytest

import kernel_core as kc
from kernel_core._selection.environment import read_environment

BOTH = ((None, ("cpu_simd", "cpu_ref")),)


@pytest.mark.parametrize(
    ("text", "rules"),
    [
        ("cpu_simd,cpu_ref", BOTH),
        (" CPU-SIMD , cpu_ref, ", BOTH),
        ("cpu_simd cpu_ref\r\n", BOTH),
        ('"cpu_simd;cpu_ref"', BOTH),
        ("['cpu_simd', 'cpu_ref']", BOTH),
        ("RMS-Norm = a, b", (("rms_norm", ("a", "b")),)),
        ("c,rms_norm=a,rope=b/x", ((None, ("c",)), ("rms_norm", ("a",)), ("rope", ("b/x",)))),
        ("rms_norm=a; c", (("rms_norm", ("a",)), (None, ("c",)))),
        ("acme::swish=a", (("acme::swish", ("a",)),)),
        (" , ", None),
    ],
)
def test_names_as_people_type_them(monkeypatch, text, rules):
    monkeypatch.setenv("KERNEL_CORE_ONLY", text)
    assert read_environment().only == rules


@pytest.mark.parametrize(("text", "value"), [("1", True), (" True ", True), ("ON", True), ("0", False), ("", None)])
def test_flags_as_people_type_them(monkeypatch, text, value):
    monkeypatch.setenv("KERNEL_CORE_STRICT", text)
    assert read_environment().strict is value


@pytest.mark.parametrize(("name", "text"), [("STRICT", "ture"), ("ONLY", "rms_norm="), ("PREFER", "=a")])
def test_what_cannot_be_read_is_an_error_that_names_the_variable(monkeypatch, name, text):
    monkeypatch.setenv(f"KERNEL_CORE_{name}", text)
    with pytest.raises(kc.ArgumentError, match=f"KERNEL_CORE_{name}: got '{text}'"):
        read_environment()


@pytest.mark.parametrize(("name", "text"), [("DISABLE", "Noisy,"), ("ONLY", "cpu-simd, cpu_ref")])
def test_a_plugin_that_is_shut_out_is_never_imported(add_distribution, run_python, tmp_path, name, text):
    add_distribution("noisy", "open('imported', 'w')")
    output = run_python(
        """
        import torch, kernel_core as kc
        kc.ops.rms_norm(torch.ones(4))
        assert not kc.has_kernel("rms_norm", "noisy") and not hasattr(kc.ops, "other")
        with kc.use(prefer=["noisy/any"]):
            kc.explain("softmax", torch.ones(4))
        print([b.reason for b in kc.backends() if b.name == "noisy"])
        """,
        **{f"KERNEL_CORE_{name}": text},
    )
    assert f"shut out by KERNEL_CORE_{name}" in output
    assert not (tmp_path / "imported").exists()


def test_variables_set_defaults_and_misspellings_get_close_matches(run_python):
    output = run_python(
        """
        import warnings, pytest, torch, kernel_core as kc
        x = torch.ones(2, 4)
        with warnings.catch_warnings(record=True) as caught:
            assert kc.explain("rms_norm", x).chosen.backend == "cpu_ref"
        print(*[each.message for each in caught])
        with pytest.raises(kc.NoKernelError):
            kc.ops.gated_activation(x.double(), x)
        kc.configure(prefer=[], strict=False)
        assert kc.explain("rms_norm", x).chosen.backend == "cpu_simd"
        kc.configure()
        assert kc.explain("rms_norm", x).chosen.backend == "cpu_ref"
        """,
        KERNEL_CORE_PREFER="rms_norm = CPU-REF, rmsnorm=cpu_ref",
        KERNEL_CORE_DISABLE="cpu_smid",
        KERNEL_CORE_STRICT="true",
    )
    assert "KERNEL_CORE_PREFER: no op is named 'rmsnorm'. Did you mean 'rms_norm'" in output
    assert "KERNEL_CORE_DISABLE: no backend is named 'cpu_smid'. Did you mean 'cpu_simd'" in output
