import io
import json
import re

import pytest
import torch
from safetensors.torch import save

import kernel_core as kc

WEIGHT = kc.quantize(torch.randn(19, 43, generator=torch.Generator().manual_seed(0)), 4, 16)
GOOD = save(WEIGHT.state_dict())


def changed(**tensors):
    return save(WEIGHT.state_dict() | tensors)


def with_header(text, data=b""):
    return len(text).to_bytes(8, "little") + text.encode() + data


def zipped():
    buffer = io.BytesIO()
    torch.save(WEIGHT, buffer)
    return buffer.getvalue()


DAMAGE = {
    "cut short.*header too small": b"",
    "cut short.*invalid header length": GOOD[:40],
    "cut short or damaged": GOOD[:-1],
    "not a safetensors file": b"GGUF" + bytes(60),
    "use torch.load": zipped(),
    "other tensors.*lm_head": save({"lm_head.weight": torch.ones(2)}),
    "version 2, and this kernel-core reads version 1": changed(format=torch.tensor([2])),
    "header too large": (1 << 40).to_bytes(8, "little") + b"{}",
    r"other tensors, \[\]": with_header("{" + " " * 70_000 + "}"),
    "damaged.*recursion": with_header('{"codes":' * 500 + "1" + "}" * 500),
    "damaged": with_header(json.dumps({"codes": dict(dtype="U8", shape=[1 << 40], data_offsets=[0, 1 << 40])})),
    r"'codes': got uint8\[2, 6, 16, 4\]": changed(format=torch.tensor([1, 4, 16, 1 << 62, 43])),
    "'shape'": changed(format=torch.tensor([1, 4, 16, -19, 43])),
    "'group_size'": changed(format=torch.tensor([1, 4, 0, 19, 43])),
    r"'format': got float16\[5\]": changed(format=torch.ones(5).half()),
    "'scales': got NaN": changed(scales=WEIGHT.scales / 0),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_bad_file_is_refused_by_name_and_cause(cause, tmp_path):
    path = tmp_path / "w.safetensors"
    path.write_bytes(DAMAGE[cause])
    with pytest.raises(kc.ArgumentError, match=f"{re.escape(str(path))}: .*{cause}"):
        kc.QuantizedWeight.load(path)


def test_a_changed_byte_of_the_header_is_refused_or_gives_a_sound_weight(tmp_path):
    path, refused = tmp_path / "w.safetensors", 0
    for index in range(8 + int.from_bytes(GOOD[:8], "little") + 40):  # the 40 are "format"
        path.write_bytes(GOOD[:index] + bytes([GOOD[index] ^ 1]) + GOOD[index + 1 :])
        try:
            weight = kc.QuantizedWeight.load(path)
        except kc.ArgumentError:
            refused += 1
        else:
            result = kc.ops.quantized_linear(torch.eye(weight.shape[1]), weight)
            torch.testing.assert_close(result, weight.dequantize().T)
    assert refused > 200


@pytest.mark.parametrize("weight", [WEIGHT, kc.quantize(torch.ones(0, 8))])
def test_a_loaded_weight_outlives_its_file(weight, tmp_path):
    path = tmp_path / "w.safetensors"
    weight.save(path)
    loaded = kc.QuantizedWeight.load(str(path))
    path.write_bytes(b"")
    assert torch.equal(loaded.dequantize(), weight.dequantize())


def test_tensors_at_the_odd_addresses_of_a_mapped_file_give_right_results():
    def shifted(tensor):
        return torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view_as(tensor)

    weight = kc.QuantizedWeight.from_state_dict({name: shifted(each) for name, each in WEIGHT.state_dict().items()})
    torch.testing.assert_close(kc.ops.quantized_linear(torch.eye(43), weight), WEIGHT.dequantize().T)


def test_what_holds_no_data_is_refused(tmp_path):
    freed = WEIGHT.state_dict()["format"]
    sparse, meta = freed.to_sparse(), freed.to("meta")
    freed.untyped_storage().resize_(0)
    for header in (freed, sparse, meta, [1, 4, 16, 19, 43]):
        with pytest.raises(kc.ArgumentError, match="'format'"):
            kc.QuantizedWeight.from_state_dict(WEIGHT.state_dict() | dict(format=header))
    with pytest.raises(kc.ArgumentError, match="meta device"):
        WEIGHT.to("meta").save(tmp_path / "w")
    with pytest.raises(kc.ArgumentError, match="no such file"):
        kc.QuantizedWeight.load(tmp_path / "w")
