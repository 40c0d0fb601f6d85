import errno
import json
import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from kernel_core._cli import main
from tests.clean_environment import ROOT, CleanEnvironment


def new_plugin(name, folder, *options):
    return main(["new-plugin", "--into", str(folder), *options, name])


@pytest.mark.parametrize("name", ["q", "acme-npu_2", "w" * 32])
def test_a_generated_project_is_complete_and_passes_ruff(name, tmp_path, capsys):
    assert new_plugin(name, tmp_path, "--json") == 0
    said = json.loads(capsys.readouterr().out)
    folder = tmp_path / name
    assert list(tmp_path.iterdir()) == [folder] == [Path(said["folder"])]
    assert {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()} == set(said["files"])
    assert folder.stat().st_mode == (folder / "tests").stat().st_mode

    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    assert project["entry-points"]["kernel_core.backends"] == {name: said["package"]}
    assert not [each for each in project["dependencies"] if each.startswith("kernel")]
    for command in (["check"], ["format", "--check"]):
        subprocess.run([sys.executable, "-m", "ruff", *command, "--no-cache"], cwd=folder, check=True)


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["../acme", "a/b", "a\\b", ".", ".."], "path"),
        (["", "1st", "Acme", "a b", "a.b", "a--b", "a-", "_a", "acme\n", "café", "a\0"], "a-z"),
        (["w" * 33], "at most 32"),
        (["class", "import"], "keyword"),
        (["cpu", "scope", "reference", "parts"], "reserved"),
        (["cuda", "rocm", "cpu-ref", "cpu_simd"], "own backends"),
        (["json", "winreg", "torch", "kernel-core", "ruff"], "shadow"),
        (["taken"], "'taken_kernels'"),
        (["in_use"], "is installed"),
    ],
)
def test_a_bad_name_is_refused_with_its_cause(names, cause, tmp_path, capsys, monkeypatch, add_backend):
    add_backend("In-Use")
    (tmp_path / "taken_kernels.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "here").mkdir()
    for name in names:
        assert new_plugin(name, tmp_path / "here") == 2
        assert cause in " ".join(capsys.readouterr().err.split())
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["here", "taken_kernels.py"]


@pytest.mark.parametrize("make", [Path.mkdir, Path.touch, lambda path: path.symlink_to("nowhere")])
def test_nothing_that_exists_is_replaced(make, tmp_path, capsys):
    make(tmp_path / "acme")
    before = (tmp_path / "acme").lstat()
    assert new_plugin("acme", tmp_path) == 2
    assert "exists" in capsys.readouterr().err
    assert [path.lstat() for path in tmp_path.rglob("*")] == [before]


def test_a_missing_parent_is_not_created(tmp_path, capsys):
    assert new_plugin("acme", tmp_path / "typo") == 2
    assert "not a folder" in " ".join(capsys.readouterr().err.split())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("accident", ["full disk", "rival"])
def test_an_accident_midway_leaves_no_half_project(accident, tmp_path, capsys, monkeypatch):
    write_text = Path.write_text

    def write(path, *args):
        if path.name == "rms_norm.py":
            if accident == "full disk":
                raise OSError(errno.ENOSPC, "No space left on device")
            (tmp_path / "acme/theirs").mkdir(parents=True)
        return write_text(path, *args)

    monkeypatch.setattr(Path, "write_text", write)
    assert new_plugin("acme", tmp_path) == 2
    assert "Nothing was written" in " ".join(capsys.readouterr().err.split())
    assert [path.name for path in tmp_path.rglob("*")] == ([] if accident == "full disk" else ["acme", "theirs"])


class Reader:
    """Follows a page's blocks: runs `sh`, saves `python` that has a title and runs the rest, and expects `text`."""

    def __init__(self, environment):
        self.environment, self.cwd, self.output = environment, environment.folder, ""

    def follow(self, markdown):
        for language, title, body in re.findall(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```$', markdown, re.M | re.S):
            if title:
                (self.cwd / title).write_text(body)
            elif language == "sh":
                for line in body.splitlines():
                    self.type(line)
            elif language == "python":
                self.output = self.environment.python(body)
            elif language == "toml":
                assert body in (self.cwd / "pyproject.toml").read_text()
            else:
                assert language == "text"
                for line in body.splitlines():
                    assert " ".join(line.split()) in " ".join(self.output.split()), self.output

    def type(self, line):
        if line.startswith("cd "):
            self.cwd = (self.cwd / line.removeprefix("cd ")).resolve(strict=True)
        else:
            status = re.search(r"# exits with (\d+)$", line)
            self.output = self.environment.shell(line, cwd=self.cwd, status=int(status[1]) if status else 0)


@pytest.mark.slow
def test_the_tutorial_works_as_written_in_a_clean_environment(tmp_path):
    environment = CleanEnvironment(tmp_path)
    environment.install(ROOT, ROOT / "plugins/cpu_ref")
    generating, heading, rest = (ROOT / "docs/writing-a-plugin.md").read_text().partition("\n## 2.")
    assert heading
    reader = Reader(environment)

    reader.follow(generating)
    assert "acme/rows" in environment.shell("kernel-core check acme")  # as generated
    reader.follow(rest)

    assert "served by acme" in reader.output
    (wheel,) = (tmp_path / "acme/dist").iterdir()
    with zipfile.ZipFile(wheel) as archive:
        modules = {name for name in archive.namelist() if ".dist-info" not in name}
    assert modules == {f"acme_kernels/{name}.py" for name in ("__init__", "rms_norm", "linear", "fused", "softmax")}
    assert not list((tmp_path / "venv").rglob("__editable__*"))  # so the wheel served the last step
