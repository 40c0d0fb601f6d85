import json
import os
import re
import sys

import pytest
import torch

import kernel_core as kc
from kernel_core._selection.environment import read_environment

X = torch.ones(4, 64)


@pytest.fixture
def text(pin, path):
    pin(lambda: [kc.ops.softmax(X), kc.ops.rms_norm(X, X[0], 1e-5)])
    return path.read_text()


def reversed_keys(text):
    return json.dumps(json.loads(text, object_pairs_hook=lambda pairs: dict(reversed(pairs))))


SPELLINGS = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-be"),
    "reordered keys": lambda text: reversed_keys(text).encode(),
    "keys from a later release": lambda text: text.replace('"op"', '"why": {"note": ["[{"]}, "op"').encode(),
    "typed by hand": lambda text: text.replace("3..4, ", " 3 .. 4 ,").replace("cpu_ref/", "CPU-ref/").encode(),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_other_spellings_read_the_same(spelling, text, path):
    path.write_bytes(SPELLINGS[spelling](text))
    with kc.use(profile=path):
        assert kc.explain("softmax", X).profile
        assert kc.explain("rms_norm", X, X[0], 1e-5).profile
        assert not kc.explain("rms_norm", X, X[0]).profile


DAMAGE = {
    "it is empty": lambda text: " \n",
    r"cut short.*line \d+": lambda text: text[:300],
    "binary or cut short": lambda text: text.encode("utf-16")[:301],
    "binary": lambda text: b"\x80\x04\x95pickle",
    "not JSON.*line 1": lambda text: "op,kernel\n",
    "another kind": lambda text: '{"model_type": "llama"}',
    "a profile is an object": lambda text: "[]",
    "version 3, and .* reads up to version 2": lambda text: '{"format": "kernel-core profile", "version": 3}',
    "version is true, expected a whole number": lambda text: text.replace('"version": 1', '"version": true'),
    "value has 5000 digits": lambda text: text.replace('"version": 1', '"version": ' + "9" * 5000),
    "larger than 4 MiB": lambda text: text + " " * (4 << 20),
    "nested too deeply": lambda text: "[" * 100_000,
    "Unterminated string": lambda text: '"\\' * 500_000 + "n",
    "'op' appears twice": lambda text: text.replace('"op"', '"op": "rope", "op"'),
    r'choices\[0\] lacks the key "kernels"': lambda text: text.replace('"kernels"', '"kernel"'),
    r"choices\[0\].kernels is .*expected ids": lambda text: text.replace("cpu_ref/torch", "os.system"),
    "'acme', which \"backends\" does not record": lambda text: text.replace("cpu_ref/", "acme/"),
    "op is 'Softmax'": lambda text: text.replace("softmax", "Softmax"),
    "has the range '4..3'": lambda text: text.replace("3..4", "4..3"),
    "has the range '3-4'": lambda text: text.replace("3..4", "3-4"),
    "expected a form like": lambda text: text.replace("33..64]", "33..64"),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_file_is_refused_by_name_and_cause(cause, text, path):
    damaged = DAMAGE[cause](text)
    path.write_bytes(damaged if isinstance(damaged, bytes) else damaged.encode())
    with pytest.raises(kc.ArgumentError, match=f"{re.escape(str(path))}: .*{cause}"):
        kc.use(profile=path)


def mutations(value):
    """Every document that differs from this one in one value, or lacks one."""
    yield from (None, True, -1, 0.5, "", "[", [], {}, [[]])
    if isinstance(value, dict):
        for key, item in value.items():
            yield {other: value[other] for other in value if other != key}
            yield from (value | {key: each} for each in mutations(item))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from ([*value[:index], each, *value[index + 1 :]] for each in mutations(item))


def test_no_wrong_value_anywhere_gives_another_error(text, path):
    refused = 0
    for document in mutations(json.loads(text)):
        path.write_text(json.dumps(document))
        try:
            scope = kc.use(profile=path)
        except kc.ArgumentError:
            refused += 1
        else:
            with scope:
                assert kc.explain("softmax", X).chosen.id == "cpu_ref/torch"
    assert refused > 150


def test_what_is_not_a_file_is_refused_and_changes_no_setting(text, path, tmp_path, monkeypatch):
    kc.configure(profile=path)
    os.mkfifo(tmp_path / "pipe")
    bad = {tmp_path / "absent": "no such file", tmp_path: "a folder", tmp_path / "pipe": "a device"}
    for given, cause in (bad | {3: "argument 'profile'", True: "argument 'profile'"}).items():
        with pytest.raises(kc.ArgumentError, match=f"configure: .*{cause}"):
            kc.configure(profile=given)
    assert kc.explain("softmax", X).profile
    monkeypatch.setenv("KERNEL_CORE_PROFILE", "absent.json")
    with pytest.raises(kc.ArgumentError, match=r"KERNEL_CORE_PROFILE: cannot read the profile absent\.json"):
        read_environment()


def test_nothing_that_a_profile_names_is_imported(text, path, tmp_path, monkeypatch):
    (tmp_path / "named_in_a_profile.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    path.write_text(text.replace("cpu_ref", "named_in_a_profile").replace('"rms_norm"', '"named_in_a_profile::op"'))
    with kc.use(profile=path), pytest.warns(kc.ProfileWarning, match="not installed"):
        kc.ops.softmax(X)
    assert "named_in_a_profile" not in sys.modules


def test_the_bytes_depend_on_neither_order_nor_counts_and_a_new_call_only_adds_lines(text, pin, path):
    def workload():
        return [kc.ops.rms_norm(eps=1e-5, weight=X[0], x=X), kc.ops.softmax(X), kc.ops.softmax(X)]

    pin(workload)
    assert path.read_text() == text
    pin(lambda: [kc.ops.layer_norm(X), workload()])
    lines = iter(path.read_text().splitlines())
    assert all(line in lines for line in text.splitlines())


def test_a_failed_write_leaves_the_old_file_and_no_other(text, pin, path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left on device: .*profile\.json"):
        pin(kc.ops.layer_norm, X)
    assert [each.read_text() for each in path.parent.iterdir()] == [text]


def test_saving_keeps_a_link_and_the_files_permissions(text, path, tmp_path):
    link = tmp_path / "link.json"
    link.symlink_to(path)
    path.chmod(0o640)
    with kc.trace() as trace:
        kc.ops.layer_norm(X)
    trace.save(link)
    assert link.is_symlink()
    assert "layer_norm" in path.read_text()
    assert path.stat().st_mode & 0o777 == 0o640
    with pytest.raises(kc.ArgumentError, match="a folder"):
        trace.save(tmp_path)
