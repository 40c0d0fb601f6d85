"""With `drop_padding`, real positions get the values that they had, or the layer keeps its padding and says why."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import kernel_core as kc

LOWEST = torch.finfo(torch.float32).min


def attended(m, x, mask, memory=None):
    q, k = (m.linear(each).unflatten(-1, (2, 2)).transpose(1, 2) for each in (x, x if memory is None else memory))
    return F.scaled_dot_product_attention(q, k, k * 2, mask).transpose(1, 2).flatten(2)


def layer(m, x, mask):
    return F.layer_norm(x + m.linear(attended(m, x, mask)), (4,))


@pytest.fixture(scope="module")
def pair(twins):
    def make(code):
        stock, model = twins(code)
        return stock, kc.kernelize(model, drop_padding=True)

    return make


@pytest.fixture(scope="module")
def plain(pair):
    return pair(layer)


def near(real):
    places = torch.arange(real.shape[1])
    return real[:, None, None] & ((places[:, None] - places).abs() < 2)


def additive(shown):
    return torch.zeros(shown.shape).masked_fill(~shown, LOWEST)


MASKS = {
    "keys": lambda real: real[:, None, None],
    "expanded": lambda real: real[:, None, None].expand(-1, 2, real.shape[1], -1),
    "additive": lambda real: additive(real[:, None, None]),
    "infinite": lambda real: real[:, None, None].float().log(),
    "a bias for each key": lambda real: additive(real[:, None, None]) + torch.randn(real.shape[1]),
    "a bias for each head": lambda real: additive(real[:, None, None]) + torch.randn(2, *[real.shape[1]] * 2),
    "near keys": near,
    "near keys, additive": lambda real: additive(near(real)),
}
REAL = st.integers(2, 7).flatmap(
    lambda length: st.lists(st.lists(st.booleans(), min_size=length, max_size=length), min_size=1, max_size=5)
)


@pytest.mark.parametrize("kind", MASKS)
@settings(max_examples=25)
@given(rows=REAL)
def test_any_padding_gives_zeros_and_leaves_the_rest(plain, kind, rows):
    stock, model = plain
    real = torch.tensor(rows)
    x, mask = torch.randn(*real.shape, 4), MASKS[kind](real)
    out = model(x, mask)
    assert_close(out[real], stock(x, mask)[real], rtol=1e-4, atol=1e-4)
    is_causal = kind.startswith("near") and not near(real).triu(1).any()
    assert is_causal or not out[~real].any()
    assert "padding is dropped" in model.status()


REAL_ONES = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0], [0, 1, 0, 1, 1]]).bool()
MASK = REAL_ONES[:, None, None]
BY_POSITION = {
    "a table for each position": lambda m, x, mask: layer(m, x + torch.arange(x.shape[1])[:, None], mask),
    "a factor for each sequence": lambda m, x, mask: layer(m, x, mask) * torch.arange(len(x))[:, None, None],
    "the padded length": lambda m, x, mask: layer(m, x, mask) * x.shape[1],
    "halves of the features": lambda m, x, mask: torch.cat(layer(m, x, mask).chunk(2, -1)[::-1], -1),
    "a softmax of the features": lambda m, x, mask: layer(m, x.softmax(-1), mask) - x.mean(-1, keepdim=True),
    "attention twice": lambda m, x, mask: layer(m, layer(m, x, mask), mask),
}


@pytest.mark.parametrize("name", BY_POSITION)
def test_code_that_treats_each_position_by_itself_drops_the_padding(pair, name):
    stock, model = pair(BY_POSITION[name])
    x = torch.randn(3, 5, 4)
    assert_close(model(x, MASK), stock(x, MASK) * REAL_ONES[..., None], rtol=1e-4, atol=1e-4)


MIXING = {
    "a mean": lambda m, x, mask: layer(m, x - x.mean(1, keepdim=True), mask),
    "a mean of the batch": lambda m, x, mask: layer(m, x, mask) - x.mean(0, keepdim=True),
    "a softmax": lambda m, x, mask: layer(m, x, mask).softmax(1),
    "the last position": lambda m, x, mask: layer(m, x, mask) + x[:, -1:],
    "the first sequence": lambda m, x, mask: layer(m, x, mask) + x[0],
    "a shift": lambda m, x, mask: layer(m, torch.cat((x[:, 1:], x[:, :1]), 1), mask),
    "a running sum": lambda m, x, mask: layer(m, x.cumsum(1), mask),
    "a triangle": lambda m, x, mask: layer(m, x.tril(), mask),
    "a transpose": lambda m, x, mask: layer(m, x, mask)[:, :4] + x[:, :4].mT,
    "a reshape": lambda m, x, mask: layer(m, x.reshape(-1, len(x), 4).transpose(0, 1), mask),
    "a second result": lambda m, x, mask: (layer(m, x, mask), x.sum(1)),
    "a mask from the input": lambda m, x, mask: layer(m, x, mask & (x[:, None, None, :, 0] > -1)),
    "two masks": lambda m, x, mask: layer(m, layer(m, x, mask), ~mask | mask),
    "a second attention without one": lambda m, x, mask: layer(m, layer(m, x, mask), None),
    "another sequence": lambda m, x, mask: x + attended(m, x, mask, torch.ones(3, 5, 4)),
}


@pytest.mark.parametrize("name", MIXING)
def test_code_that_may_mix_positions_keeps_the_padding(pair, name):
    stock, model = pair(MIXING[name])
    x = torch.randn(3, 5, 4)
    assert_close(model(x, MASK), stock(x, MASK), rtol=1e-4, atol=1e-4)
    assert "padding is kept, since" in model.status()


def test_the_mask_of_another_sequence_of_the_same_length_hides_no_query(pair):
    stock, model = pair(lambda m, x, memory, mask: x + attended(m, x, mask, memory))
    x, memory = torch.randn(2, 3, 5, 4)
    assert_close(model(x, memory, MASK), stock(x, memory, MASK))
    assert "it attends to another sequence" in model.status()


def test_a_term_that_two_sequences_share_does_not_make_them_one(pair):
    stock, model = pair(lambda m, x, memory, places, mask: x + attended(m, x + places, mask, memory + places))
    given = torch.randn(3, 3, 5, 4)
    assert_close(model(*given, MASK), stock(*given, MASK))


def test_a_decoder_computes_its_padding_which_predicts_the_first_token(plain):
    stock, model = plain
    x, mask = torch.randn(3, 5, 4), MASK & torch.ones(5, 5, dtype=torch.bool).tril()
    assert_close(model(x, mask), stock(x, mask), rtol=1e-4, atol=1e-4)


def test_a_batch_of_nothing_but_padding_gives_gradients_of_zero(pair):
    _, model = pair(attended)
    with torch.enable_grad():
        model(torch.randn(3, 5, 4), torch.zeros_like(MASK)).sum().backward()
    assert all(each.grad is not None and not each.grad.any() for each in model.parameters())


def test_a_query_that_a_finite_mask_leaves_no_key_still_weighs_them_all(plain):
    stock, model = plain
    x, mask = torch.randn(3, 5, 4), additive(MASK.repeat(1, 1, 5, 1))
    mask[1, :, 0] = LOWEST
    assert_close(model(x, mask)[REAL_ONES], stock(x, mask)[REAL_ONES], rtol=1e-4, atol=1e-4)


def test_only_real_positions_are_computed(pair):
    rows = []
    counting = kc.Kernel(
        "linear", lambda x, weight, bias: rows.append(x.shape[:-1].numel()) or F.linear(x, weight, bias)
    )
    _, model = pair(layer)
    with kc.use(kernels=counting):
        model(torch.randn(3, 5, 4), MASK)
    assert set(rows) == {11}


def test_gradients_are_those_of_the_real_positions(pair):
    def gradients(model):
        given = [each.clone().requires_grad_() for each in (x, mask)]
        loss = (model(*given) * weights).sum()
        return torch.autograd.grad(loss, [*given, *model.parameters()])

    stock, model = pair(layer)
    x, mask, weights = torch.randn(3, 5, 4), additive(MASK), torch.randn(3, 5, 4) * REAL_ONES[..., None]
    with torch.enable_grad():
        assert_close(gradients(model), gradients(stock), rtol=1e-4, atol=1e-4)
    assert "padding is dropped" in model.status()


def test_it_is_off_by_default_and_stays_as_it_was_last_set(twins):
    def drops(model):
        return not model(torch.randn(3, 5, 4), MASK)[~REAL_ONES].any()

    _, model = twins(layer)
    assert not drops(model)
    assert drops(kc.kernelize(model, drop_padding=True))
    assert drops(kc.kernelize(model))
    assert drops(copy.deepcopy(model))
    assert not drops(kc.kernelize(copy.deepcopy(model), drop_padding=False))
    assert not drops(kc.kernelize(kc.restore(model)))
    with pytest.raises(kc.ArgumentError, match=r"drop_padding.*True or False"):
        kc.kernelize(model, drop_padding="yes")
