"""Encoders, vision models and encoder-decoders: one recording for all sizes, and `drop_padding`."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close

import kernel_core as kc
from kernel_core._programs import replay

transformers = pytest.importorskip("transformers")
built = pytest.importorskip("tests.models.tiny").built
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning", "ignore::DeprecationWarning")
CLOSE = dict(rtol=1e-4, atol=1e-4)


def text(rows, length):
    """Padded on the right, on the left, and not at all."""
    mask = torch.ones(rows, length, dtype=torch.long)
    mask[0, :2] = mask[2:, -3:] = 0
    return dict(input_ids=torch.randint(5, 100, (rows, length)), attention_mask=mask)


def generated(model, rows, length):
    torch.manual_seed(length)
    options = dict(max_new_tokens=length // 2, min_new_tokens=length // 2, num_beams=1, output_logits=True)
    return torch.stack(model.generate(**text(rows, length), **options, return_dict_in_generate=True).logits)


def encoded(make):
    def call(model, rows, length):
        torch.manual_seed(length)
        return model(**make(rows, length))[0]

    return call


TEXT = encoded(text)
IMAGES = encoded(lambda rows, length: dict(pixel_values=torch.randn(rows, 3, 32, 32)))
SOUND = encoded(lambda rows, length: dict(input_values=torch.randn(rows, 400 * length)))
CALLS = {
    **dict.fromkeys(("bert", "mpnet", "modernbert", "roformer"), TEXT),
    **dict.fromkeys(("vit", "convnext", "resnet"), IMAGES),
    **dict.fromkeys(("mt5", "bart"), generated),
    "wav2vec2": SOUND,
}


def tiny(family, call):
    kind = transformers.AutoModelForSeq2SeqLM if call is generated else transformers.AutoModel
    model = next(each for each in built(family, kind) if not isinstance(each, Exception))
    for parameter in model.parameters():  # ones and zeros would hide a norm's weight or a bias that is dropped
        parameter.add_(torch.randn_like(parameter), alpha=0.1 if parameter.ndim == 1 else 0.01)
    return model


def details(model):
    report = kc.report(model)
    return [each.detail for each in (*report.replaced, *report.left) if each.kind == "layer"]


@pytest.mark.parametrize("family", CALLS)
def test_other_sizes_need_no_new_recording(family, monkeypatch):
    call = CALLS[family]
    stock = tiny(family, call)
    model = kc.kernelize(copy.deepcopy(stock))
    call(model, 3, 11)
    with monkeypatch.context() as patch:
        patch.setattr(replay, "record", lambda *args: pytest.fail("it was recorded again"))
        result, expected = call(model, 5, 14), call(stock, 5, 14)
    assert_close(result, expected, rtol=0, atol=1e-4 * float(expected.abs().max()))
    assert any("replayed as" in each for each in details(model))
    assert not any("as written" in each for each in details(model))


@pytest.mark.parametrize("family", ["bert", "mpnet", "modernbert", "mt5"])
def test_an_encoder_drops_its_padding(family):
    stock = tiny(family, TEXT)
    stock = stock.encoder if family == "mt5" else stock
    model = kc.kernelize(copy.deepcopy(stock), drop_padding=True)
    for rows, length in ((3, 9), (1, 6), (6, 7)):
        batch = text(rows, length)
        real, out = batch["attention_mask"].bool(), model(**batch, output_hidden_states=True)
        assert_close(out[0][real], stock(**batch)[0][real], **CLOSE)
        assert not out.hidden_states[1][~real].any()


def test_layers_that_convolve_keep_it():
    stock, batch = tiny("convbert", TEXT), text(3, 9)
    model = kc.kernelize(copy.deepcopy(stock), drop_padding=True)
    assert_close(model(**batch)[0], stock(**batch)[0], **CLOSE)
    assert all("padding is kept" in each for each in details(model))


def test_an_encoder_decoder_generates_the_same_without_its_encoders_padding():
    stock = tiny("bart", generated)
    model = kc.kernelize(copy.deepcopy(stock), drop_padding=True)
    assert_close(generated(model, 3, 9), generated(stock, 3, 9), **CLOSE)
    assert sum("padding is dropped" in each for each in details(model)) == 2


def test_a_quantized_encoder_gives_the_same_bits_without_its_padding_and_after_pickling():
    padded, batch = kc.kernelize(tiny("bert", TEXT), quantize="int8"), text(4, 9)
    model = pickle.loads(pickle.dumps(kc.kernelize(copy.deepcopy(padded), drop_padding=True)))
    assert_close(model(**batch)[0], padded(**batch)[0] * batch["attention_mask"][..., None], rtol=0, atol=0)


def test_a_layer_of_bert_is_four_calls(add_backend, traced):
    fused = ("norm_qkv", "linear_add", "feed_forward")
    add_backend("fused", *(kc.Kernel(op, kc.get_kernel(op, "cpu_ref")) for op in fused), priority=20)
    model = kc.kernelize(tiny("bert", TEXT))
    model(**text(3, 9))
    assert details(model) == ["replayed as norm_qkv, attention, linear_add, feed_forward"] * 2
