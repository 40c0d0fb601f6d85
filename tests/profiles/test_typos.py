"""What is typed into a profile is obeyed, or gives a message that names the entry."""

import json

import pytest
import torch

import kernel_core as kc
from kernel_core._ops.samples import Inputs
from kernel_core._selection.process import find_op
from kernel_core.testing._cases import recipes

X = torch.ones(4, 64)
FIRST = r"devices\[0\]\.choices\[0\]"
pytestmark = pytest.mark.filterwarnings("error::kernel_core.ProfileWarning")


@kc.define_op("typos::swish")
def swish(x: torch.Tensor, beta: float = 1.0) -> torch.Tensor:
    return x * torch.sigmoid(beta * x)


@pytest.fixture
def edit(pin, path, add_backend, softmax):
    """Pins the reference for one call, installs a kernel that would displace it, and edits the profile."""

    def edited(fn=kc.ops.softmax, *, device=(), arguments=(), **choice):
        pin(fn, X)
        add_backend("acme", softmax(), kc.Kernel("typos::swish", lambda x: x))
        document = json.loads(path.read_text())
        first = document["devices"][0]["choices"][0]
        first["arguments"].update(arguments)
        first.update(choice)
        document["devices"][0].update(device)
        path.write_text(json.dumps(document))
        return document

    return edited


REFUSED = {
    f"{FIRST}.op is 'sofmax'.*Did you mean 'softmax'": dict(op="sofmax"),
    f"{FIRST}.op is 'typos:swish'": dict(op="typos:swish"),
    r"devices\[0\].type is 'cpu:0'": dict(device={"type": "cpu:0"}),
    r"devices\[0\].type is 'gpu'": dict(device={"type": "gpu"}),
    f"{FIRST} has the key 'requires_grad'.*needs_grad": dict(requires_grad=True),
    f"{FIRST}, softmax has no argument 'dims'.*Did you mean 'dim'": dict(arguments={"dims": "int[0]"}),
    f"{FIRST}, argument 'x' of softmax is 'fp32.*one of.*float32": dict(arguments={"x": "fp32[4, 64]"}),
    f"{FIRST}, argument 'x' of softmax is 'float32'.*a tensor such as": dict(arguments={"x": "float32"}),
    f"{FIRST}, argument 'x' .*expected 'strided'": dict(arguments={"x": "float32[4, 64] contiguous"}),
    f"{FIRST}, argument 'dim' of softmax is '0'.*a range such as": dict(arguments={"dim": "0"}),
    f"{FIRST}, argument 'eps' of rms_norm is '1e-5'.*'float'": dict(op="rms_norm", arguments={"eps": "1e-5"}),
    f"{FIRST} lacks the argument 'weight'": dict(op="linear"),
    f"{FIRST}, argument 'weight'.*int4/32": dict(op="quantized_linear", arguments={"weight": "int4[8, 64]"}),
    f"{FIRST}, argument 'interleaved'.*True or False": dict(op="rope", arguments={"interleaved": "true"}),
    f"{FIRST}, argument 'activation'.*'gelu'": dict(op="gated_activation", arguments={"activation": "gelu"}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_an_entry_that_no_call_could_match_is_refused(message, edit, path):
    edit(**REFUSED[message])
    with pytest.raises(kc.ArgumentError, match=message):
        kc.use(profile=path)


@pytest.mark.parametrize(
    "changes", [dict(op=" softmax "), dict(device={"type": "CPU"}), dict(arguments={"dim": "int[-1]"}), dict(note="")]
)
def test_what_has_one_meaning_is_obeyed(changes, edit, path, ran):
    edit(**changes)
    with kc.use(profile=path):
        assert ran(kc.ops.softmax, X) == ["cpu_ref/torch"]


def test_sections_for_one_device_add_up_unless_they_disagree(edit, path, ran):
    document = edit()
    (section,) = document["devices"]
    path.write_text(json.dumps(document | {"devices": [section | {"choices": []}, section, section]}))
    with kc.use(profile=path):
        assert ran(kc.ops.softmax, X) == ["cpu_ref/torch"]
    rival = section | {"choices": [section["choices"][0] | {"kernels": ["cpu_ref/other"]}]}
    path.write_text(json.dumps(document | {"devices": [section, rival]}))
    with pytest.raises(kc.ArgumentError, match=rf"devices\[1\]\.choices\[0\] and {FIRST} name different kernels"):
        kc.use(profile=path)


@pytest.mark.parametrize(
    ("changes", "strict", "raised", "message"),
    [
        (dict(op="typos::swsh"), False, kc.ProfileWarning, f"{FIRST} names the op 'typos::swsh'.*'typos::swish'"),
        (dict(op="typos::swsh"), True, kc.ArgumentError, f"{FIRST} names the op 'typos::swsh'"),
        (dict(arguments={"bta": "float"}), False, kc.ArgumentError, f"{FIRST}, typos::swish has no argument 'bta'"),
    ],
)
def test_an_outsiders_op_is_checked_when_it_is_called(changes, strict, raised, message, edit, path):
    edit(swish, **changes)
    with kc.use(profile=path, strict=strict), pytest.raises(raised, match=message):
        swish(X)


@pytest.mark.parametrize("op", ["kernel_core::softmax", "aten::softmax"])
def test_a_namespace_before_a_built_in_op_is_named(op, edit, path):
    edit(op=op)
    with kc.use(profile=path), pytest.raises(kc.ProfileWarning, match=f"{FIRST} names the op '{op}'.*mean 'softmax'"):
        kc.ops.softmax(X)


def test_another_programs_op_is_no_typo(edit, path, ran):
    edit(swish, op="elsewhere::blend")
    with kc.use(profile=path):
        assert ran(swish, X) == ["acme/lambda"]


@pytest.mark.parametrize("op", kc.ops.__all__)
def test_no_call_is_written_as_an_entry_that_is_refused(op, pin, path, add_backend):
    add_backend("acme", kc.Kernel(op, lambda **arguments: None))
    calls = [each.make(Inputs(torch.bfloat16)) for each in recipes(find_op(op), [], quick=True)]
    pin(lambda: [getattr(kc.ops, op)(**each) for each in calls])
    with kc.use(profile=path):
        assert all(kc.explain(op, **each).profile for each in calls)
