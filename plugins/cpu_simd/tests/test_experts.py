import pytest
import torch

import kernel_core as kc
from kernel_core.testing import assert_matches


def mixture(rows, hidden=96, inner=72, count=6, k=3, bits=None):
    torch.manual_seed(0)
    stacks = torch.randn(count, 2 * inner, hidden) / hidden**0.5, torch.randn(count, hidden, inner) / inner**0.5
    gate_up, down = (kc.quantize(each.flatten(0, 1), bits) if bits else each for each in stacks)
    weights, indices = torch.randn(rows, count).softmax(-1).topk(k)
    return dict(x=torch.randn(rows, hidden), gate_up=gate_up, down=down, indices=indices, weights=weights)


def some_rows(given, rows):
    return given | {name: given[name][rows] for name in ("x", "indices", "weights")}


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("rounded", [True, False])
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(("hidden", "inner"), [(90, 41), (1100, 72)])
def test_a_rows_bits_depend_on_neither_the_batch_nor_the_threads(native, threads, hidden, inner, bits, rounded):
    fn, given = native("experts"), mixture(150, hidden, inner, 3, bits=bits) | dict(quantize_input=rounded)
    threads(1)
    whole = fn(**given)
    for count in (1, 2, 3):
        threads(count)
        for rows in (slice(7, 8), slice(3, 5), slice(40, 49), slice(None)):
            assert torch.equal(fn(**some_rows(given, rows)), whole[rows])


def test_a_batch_too_large_for_one_pass(native):
    given = mixture(2100, 1000, 8, 8, 8, bits=8) | dict(quantize_input=True)
    rows = [0, 1049, 1050, 2099]
    assert_matches("experts", native("experts")(**given)[rows], **some_rows(given, rows))


def test_it_refuses_what_it_cannot_index_by(native):
    fn, given = native("experts"), mixture(2)
    for value in (6, -1, 2**62, -(2**63)):
        with pytest.raises(ValueError, match=f"from 0 to 5; got {value}$"):
            fn(**given | dict(indices=torch.tensor([[0, 1, 2], [0, 1, value]])))
    codes = mixture(2, bits=8)
    for name, values in dict(
        x=[given["x"][0], given["x"][:, 1:], given["x"][:1]],
        gate_up=[given["gate_up"][1:], given["gate_up"][:, 1:], given["gate_up"][0], codes["down"]],
        down=[given["down"][1:], given["down"][..., 1:], codes["gate_up"], kc.quantize(torch.ones(577, 72))],
        indices=[given["indices"][0], given["indices"].float()],
        weights=[given["weights"][:, 1:]],
    ).items():
        for value in values:
            with pytest.raises((TypeError, ValueError), match=r"^experts: "):
                fn(**given | {name: value})


def test_torch_gets_only_dense_experts_with_many_rows_each():
    def chosen(rows, **options):
        return kc.explain("experts", **mixture(rows, 136, 136, **options)).chosen.id

    assert chosen(600) == "cpu_simd/torch"
    for each in (chosen(30), chosen(600, count=120), chosen(600, bits=8)):
        assert each.startswith("cpu_simd/")
        assert each != "cpu_simd/torch"
