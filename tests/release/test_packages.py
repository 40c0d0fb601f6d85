"""Each way to install kernel-core, in a clean environment outside the checkout."""

import email
import json
import re
import tarfile
import zipfile

import pytest

from tests.clean_environment import clean_environment  # noqa: F401

# ruff: noqa: F811
pytestmark = [pytest.mark.release, pytest.mark.xdist_group("release")]

BACKENDS = ("cpu_ref", "cpu_simd", "cuda", "liger", "onednn", "rocm")
DISTRIBUTIONS = ["kernel_core", *(f"kernel_core_{each}" for each in (*BACKENDS, "triton"))]

MAIN_JOB = """
import json, sys, torch
from transformers import LlamaConfig, LlamaForCausalLM
import kernel_core as kc

assert kc.__file__.startswith(sys.prefix)
torch.manual_seed(0)
sizes = dict(hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)
model = LlamaForCausalLM(LlamaConfig(vocab_size=99, eos_token_id=None, **sizes)).eval()
prompt = torch.arange(3, 12)[None]
before = model.generate(prompt, max_new_tokens=6, do_sample=False)
kc.kernelize(model)
with kc.trace() as trace:
    assert model.generate(prompt, max_new_tokens=6, do_sample=False).equal(before)
print(json.dumps({
    "installed": sorted(each.name for each in kc.backends()),
    "ran": sorted({each.backend for each in trace.records}),
    "native key": "kernel_core._calling._key" in sys.modules,
}))
"""


def assert_main_job_runs_natively(environment, installed=BACKENDS):
    seen = json.loads(environment.python(MAIN_JOB))
    assert seen == {"installed": list(installed), "ran": ["cpu_simd"], "native key": True}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_a_wheel_is_typed_described_and_holds_only_its_package(dist, name):
    (path,) = dist.glob(f"{name}-*.whl")
    with zipfile.ZipFile(path) as wheel:
        files = wheel.namelist()
        info = next(each for each in files if each.endswith(".dist-info/METADATA")).removesuffix("/METADATA")
        metadata = email.message_from_bytes(wheel.read(f"{info}/METADATA"))
    assert {each.partition("/")[0] for each in files} == {name, info}
    assert {f"{name}/py.typed", f"{info}/licenses/LICENSE"} <= set(files)
    assert (metadata["License-Expression"], metadata["Requires-Python"]) == ("MIT", ">=3.11")
    assert metadata["Summary"]
    assert metadata.get_payload().strip()
    assert "Typing :: Typed" in metadata.get_all("Classifier")
    assert [each for each in metadata.get_all("Requires-Dist") if not re.search("[>=]=", each)] == []


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_a_source_archive_holds_nothing_built(dist, name):
    (path,) = dist.glob(f"{name}-*.tar.gz")
    with tarfile.open(path) as archive:
        assert [each for each in archive.getnames() if re.search(r"\.(so|o|pyc)$|/build/", each)] == []


def test_from_wheels(clean_environment, dist):
    clean_environment.shell(f"python -m pip install {dist}/*.whl")
    assert_main_job_runs_natively(clean_environment)
    assert "cpu_simd" in clean_environment.run("kernel-core", "explain", "rms_norm", "4x64")
    clean_environment.run("kernel-core", "new-plugin", "acme")

    script = clean_environment.folder / "typed.py"
    script.write_text("import torch, kernel_core as kc\nkc.ops.rms_norm(torch.ones(2), epsilon=1.0)\n")
    assert 'Unexpected keyword argument "epsilon"' in clean_environment.run("python", "-m", "mypy", script, status=1)


def test_from_source_archives(clean_environment, dist):
    clean_environment.shell(f"python -m pip install {dist}/*.tar.gz")
    assert_main_job_runs_natively(clean_environment)


def test_from_a_git_url(clean_environment, repository):
    url = f"git+{repository.as_uri()}"
    plugins = [f"{url}#subdirectory=plugins/{name}" for name in ("cpu_ref", "cpu_simd")]
    clean_environment.run("python", "-m", "pip", "install", url, *plugins)
    assert_main_job_runs_natively(clean_environment, ["cpu_ref", "cpu_simd"])


def test_by_the_readmes_lines(clean_environment, repository):
    lines = re.findall(r"^pip install .*", (repository / "README.md").read_text(encoding="utf-8"), re.MULTILINE)
    clean_environment.shell(f"git clone {repository} clone")
    for line in lines:
        clean_environment.shell(f"python -m {line}", cwd=clean_environment.folder / "clone")
    assert_main_job_runs_natively(clean_environment, ["cpu_ref", "cpu_simd", "cuda", "onednn", "rocm"])


def test_the_core_and_the_reference_need_no_compiler(clean_environment, dist):
    archives = f"{dist}/kernel_core-*.tar.gz {dist}/kernel_core_cpu_ref-*.tar.gz"
    clean_environment.shell(f"CC=/nonexistent CXX=/nonexistent python -m pip install --no-cache-dir {archives}")
    seen = json.loads(clean_environment.python(MAIN_JOB))
    assert seen == {"installed": ["cpu_ref"], "ran": ["cpu_ref"], "native key": False}
