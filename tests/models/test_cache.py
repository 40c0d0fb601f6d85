"""The cache grows in place, and is Transformers' own in what it holds, shares and frees."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from torch.testing import assert_close

import kernel_core as kc

transformers = pytest.importorskip("transformers")
CLOSE = dict(rtol=1e-4, atol=1e-4)


def buffers(cache):
    return [each.untyped_storage() for layer in cache.layers for each in (layer.keys, layer.values)]


def decoding(model, ids, **options):
    """The cache of all the ids, of which the last came in a step of its own."""
    return model(ids[:, -1:], past_key_values=model(ids[:, :-1], **options).past_key_values).past_key_values


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2", "phi3"])
@pytest.mark.parametrize("given", [False, True])
def test_the_cache_grows_in_place(given, family, mode, build, ids):
    model = kc.kernelize(build(family))
    with mode():
        cache = decoding(model, ids, past_key_values=transformers.DynamicCache() if given else None)
        before = [each.data_ptr() for each in buffers(cache)]
        for _ in range(5):
            model(ids[:, :1], past_key_values=cache)
    assert type(cache) is transformers.DynamicCache
    assert cache.get_seq_length() == 13
    assert [each.data_ptr() for each in buffers(cache)] == before


HOLDS = {
    "the tensor": lambda keys: keys,
    "a view": lambda keys: keys[0],
    "an alias": lambda keys: keys.detach(),
    "an array": lambda keys: torch.from_numpy(keys.numpy()),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("hold", HOLDS)
def test_what_a_caller_kept_of_an_earlier_step_shares_nothing_with_the_cache(hold, mode, build, ids):
    def run(model):
        cache = decoding(model, ids)
        held = HOLDS[hold](cache.layers[0].keys)
        model(ids[:, :1], past_key_values=cache)
        held.neg_()
        logits = model(ids[:, :1], past_key_values=cache).logits
        cache.layers[0].keys.mul_(3)
        return logits, held

    with mode():
        assert_close(run(kc.kernelize(build())), run(build()), **CLOSE)


def test_a_saved_cache_holds_its_values_and_zeros(build, ids):
    model = kc.kernelize(build())
    litter = [torch.full((2, 64, 8), 7.0) for _ in range(100)]  # what the allocator will hand out next
    del litter
    cache = decoding(model, ids)
    cache.crop(-4)
    model(ids[:, :1], past_key_values=cache)
    torch.save(cache, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for layer, storage in zip(loaded.layers, buffers(loaded)[::2], strict=True):
        assert layer.keys.shape[2] == 5
        assert torch.empty(0).set_(storage).count_nonzero() == layer.keys.count_nonzero()


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_prompts_cache_is_contiguous_and_saves_as_safetensors(family, build, batch):
    from safetensors.torch import load, save

    def run(model):
        layer = model(batch["input_ids"]).past_key_values.layers[1]
        return load(save({"keys": layer.keys, "values": layer.values}))

    assert_close(run(kc.kernelize(build(family))), run(build(family)), **CLOSE)


def test_a_cache_that_another_process_may_see_is_left_as_it_is(build, ids):
    model = kc.kernelize(build())
    cache = decoding(model, ids)
    cache.layers[0].keys.share_memory_()
    model(ids[:, :1], past_key_values=cache)
    assert not cache.layers[0].keys.is_shared()


def test_memory_is_bounded_and_given_back(build):
    long = torch.randint(3, 100, (1, 3000))
    model = kc.kernelize(build("mistral", sliding_window=64))
    cache = model(long).past_key_values
    model(long[:, :1], past_key_values=cache)
    assert all(each.nbytes() <= 2 * cache.layers[0].keys.nbytes + 1024 for each in buffers(cache))

    model = kc.kernelize(build())
    cache = decoding(model, long)
    assert all(each.nbytes() <= 1.3 * cache.layers[0].keys.nbytes for each in buffers(cache))
    cache.crop(-2900)
    model(long[:, :1], past_key_values=cache)
    assert all(each.nbytes() <= 2 * cache.layers[0].keys.nbytes for each in buffers(cache))


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_no_program_keeps_a_cache_an_input_or_a_weight_alive(quantize, build, ids):
    model = kc.kernelize(build(), quantize=quantize)
    gc.disable()
    try:
        cache = model.generate(ids, max_new_tokens=12, min_new_tokens=12, return_dict_in_generate=True).past_key_values
        model(ids[:, :2], past_key_values=cache)  # a call that is recorded
        references = [*map(weakref.ref, buffers(cache))]
        for layer in cache.layers:  # as `reset` does, except in Transformers 5.17, where it zeroes them
            layer.keys = layer.values = None
        assert not any(each() for each in references)
    finally:
        gc.enable()
    stored = [each.codes if hasattr(each, "codes") else each for each in model.parameters()]
    references = [weakref.ref(each.untyped_storage()) for each in stored]
    del stored
    model.to("meta")
    gc.collect()
    assert not any(each() for each in references)


def fork(cache):
    other = copy.copy(cache)
    other.layers = [copy.copy(each) for each in cache.layers]
    return other


def cropped(cache):
    cache.crop(-3)
    return cache


def reordered(cache):
    cache.reorder_cache(torch.tensor([2, 0, 0]))
    return cache


def reassigned(cache):
    cache.layers[0].keys.data = cache.layers[0].keys.flip(2)
    return cache


def emptied(cache):
    cache.reset()
    return cache


@pytest.mark.parametrize(
    "edit",
    [cropped, reordered, reassigned, emptied, fork, copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))],
)
def test_a_cache_that_is_edited_or_copied_continues_right_and_spoils_no_tensor_handed_out(edit, build, batch):
    def run(model):
        ids = batch["input_ids"]
        cache = decoding(model, ids, past_key_values=transformers.DynamicCache())
        held = cache.layers[1].values
        edited = edit(cache)
        first = model(ids[:, 2:4], past_key_values=edited).logits
        second = model(ids[:, 5:], past_key_values=cache).logits
        return first, second, model(ids[:, :1], past_key_values=edited).logits, held

    assert_close(run(kc.kernelize(build())), run(build()), **CLOSE)


def test_one_cache_passes_between_kinds_of_call_and_inference_mode(build, ids):
    def run(model):
        with torch.inference_mode():
            cache = decoding(model, ids)
        modes = [{}, dict(output_hidden_states=True), {}, {}]
        return [model(ids[:, :2], past_key_values=cache, **mode).logits for mode in modes]

    assert_close(run(kc.kernelize(build("qwen2"))), run(build("qwen2")), **CLOSE)


def test_a_kernel_that_fails_part_way_leaves_the_cache_as_it_was(build, ids):
    def broken(gate, up, activation):
        raise ZeroDivisionError

    model = kc.kernelize(build())
    cache = decoding(model, ids)
    with kc.use(kernels=kc.Kernel("gated_activation", broken)), pytest.raises(ZeroDivisionError):
        model(ids[:, :1], past_key_values=cache)
    assert_close(
        model(ids[:, :2], past_key_values=cache).logits, model(torch.cat((ids, ids[:, :2]), 1)).logits[:, 8:], **CLOSE
    )
