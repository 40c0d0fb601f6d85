import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import kernel_core as kc
from kernel_core._cli import COMMANDS

SCRIPT = str(Path(sys.executable).with_name("kernel-core"))
PAGE = Path(__file__).parents[2] / "docs" / "command-line.md"
SHOWN = [line for block in re.findall(r"```sh\n(.*?)```", PAGE.read_text(), re.DOTALL) for line in block.splitlines()]


@pytest.mark.parametrize("line", SHOWN)
def test_the_commands_in_the_manual_work(cli, line):
    program, *argv = shlex.split(line)
    assert program == "kernel-core"
    if "--assume" in argv and argv[-1].partition(":")[0] not in [each.name for each in kc.backends()]:
        pytest.skip("the plugin that it names is not installed")
    result = cli([*argv, "--rounds=1"] if argv[0] == "bench" else argv)
    assert (result.code, result.err) == (0, "")
    assert "cpu_ref" in result.out


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help_json_and_a_line_in_the_manual(cli, command):
    result = cli([command, "--help"])
    assert result.code == 0
    assert "--json" in result.out
    assert f"`{command}" in PAGE.read_text()


def test_version(cli):
    assert cli("--version").out == f"kernel-core {kc.__version__}\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "commands:"),
        ("explian", "Did you mean 'explain'?"),
        ("ops --jsn", "unrecognized arguments: --jsn"),
        ("ops rmsnorm --json", "Did you mean 'rms_norm'"),
        ("explain rms_norm", "as in: kernel-core explain rms_norm 512x4096"),
        ("explain rms_norm 8 --backend cpu_rf", "Did you mean 'cpu_ref'"),
        ("explain rms_norm 8 --assume sm_90", "a name like 'cuda:sm_90'"),
        ("explain rms_norm 8 --dtype int8", "expected a floating dtype"),
        ("explain rms_norm 8 --device gpu", "expected a torch device"),
        ("explain rms_norm 4x8:cuda weight=8:cpu", "'x' is on cuda, 'weight' is on cpu"),
        ("bench rms_norm 4x8 weight=9", "argument 'weight'"),
        ("bench rms_norm --rounds 0", "a whole number from 1"),
        ("bench rms_norm --device meta", "cannot time anything on meta"),
        ("bench rms_norm 4x8:cuda:99", "cannot time anything on cuda:99"),
        ("bench rms_norm 9999999x9999999", "Choose smaller shapes"),
        ("bench attention 1x1x999999x1 1x1x999999x1 1x1x999999x1", "Choose smaller shapes"),
        ("bench cross_entropy 4x0 4", "argument 'target'"),
    ],
)
def test_a_mistake_gets_a_message_and_exit_2(cli, line, message):
    result = cli(line)
    assert (result.code, result.out) == (2, "")
    assert message in result.err


def test_a_broken_plugin_is_one_line_on_stderr(cli):
    def fail(op):
        raise ImportError("no\nlibrary")

    backend = kc.hookimpl(lambda: kc.Backend("acme", "cpu"))
    kc.register(SimpleNamespace(provides_backend=backend, kernel_for_op=kc.hookimpl(fail)))
    try:
        result = cli("explain softmax 8 --json")
    finally:
        kc.unregister("acme")
    assert result.code == 0
    (line,) = result.err.splitlines()
    assert line.startswith("kernel-core: warning: kernel-core plugin 'acme' failed to list its kernels for softmax")
    assert "ImportError: no library" in line


def test_the_script_reports_settings_and_keeps_a_noisy_plugin_out_of_its_json(tmp_path, add_distribution):
    add_distribution("noisy", "print('hello'); raise OSError('libacme.so is missing')")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path), "KERNEL_CORE_PREFER": "cpu_ref", "UNRELATED": "private"}
    result = subprocess.run([SCRIPT, "backends", "--json"], env=environment, capture_output=True, text=True, check=True)
    report = json.loads(result.stdout)
    assert "libacme.so is missing" in next(each["reason"] for each in report["backends"] if each["name"] == "noisy")
    assert report["environment"]["KERNEL_CORE_PREFER"] == "cpu_ref"
    assert "private" not in result.stdout
    assert "hello" in result.stderr


def test_the_module_writes_ascii_in_an_ascii_locale():
    argv = [sys.executable, "-m", "kernel_core", "bench", "softmax", "4x8", "--rounds=1"]
    output = subprocess.run(argv, env={**os.environ, "LC_ALL": "C"}, capture_output=True, check=True).stdout
    assert output.isascii()
    assert b"####" in output


def test_a_closed_pipe_ends_quietly():
    read, write = os.pipe()
    os.close(read)
    result = subprocess.run([SCRIPT, "ops"], stdout=write, stderr=subprocess.PIPE)
    os.close(write)
    assert (result.returncode, result.stderr) == (141, b"")


@pytest.mark.skipif(sys.platform != "linux", reason="writes to /dev/full")
class TestOutputThatCannotBeWritten:
    LINES = (
        "backends", "ops", "ops softmax", "explain softmax 8", "bench softmax 8 --rounds=1", "new-plugin acme",
        "check cpu_ref --op softmax --no-isolate --case CASE", "ops --json", "ops --help", "--version",
    )  # fmt: skip

    @pytest.mark.parametrize("line", LINES)
    @pytest.mark.parametrize("closed_pipe", [False, True])
    def test_every_command_ends_in_one_line_or_none(self, line, closed_pipe, cli, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        read, write = os.pipe() if closed_pipe else (None, "/dev/full")
        if closed_pipe:
            os.close(read)
        with open(write, "w") as stdout, contextlib.redirect_stdout(stdout):  # closing flushes, as Python's exit does
            result = cli([each.replace("CASE", "float32: width 7") for each in line.split()])
        full = (74, "kernel-core: error: No space left on device\n")
        assert (result.code, result.err) == ((141, "") if closed_pipe else full)

    def test_so_does_the_script(self):
        with open("/dev/full", "w") as full:
            result = subprocess.run([SCRIPT, "ops"], stdout=full, stderr=subprocess.PIPE, text=True)
        assert (result.returncode, result.stderr) == (74, "kernel-core: error: No space left on device\n")

    def test_a_closed_stdout_is_named(self, cli):
        with contextlib.redirect_stdout(None):
            result = cli("ops")
        assert (result.code, result.err) == (74, "kernel-core: error: stdout is closed\n")


def test_ctrl_c_ends_quietly(cli, add_backend):
    add_backend("acme", kc.Kernel("softmax", lambda x: signal.raise_signal(signal.SIGINT)))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        result = cli("bench softmax 4x8")
    finally:
        signal.signal(signal.SIGINT, before)
    assert (result.code, result.out, result.err) == (130, "", "")


def test_the_library_does_not_import_the_terminal_library(run_python):
    assert run_python("import sys, kernel_core, kernel_core._measure.timing; print('rich' in sys.modules)") == "False\n"
