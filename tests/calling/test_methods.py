import asyncio
import copy
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kernel_core as kc


def registry(value):
    return [kc.Kernel("rms_norm", lambda x: x * value)]


def mark():
    return kc.ops.rms_norm(torch.ones(1)).round().item()


class Model(torch.nn.Module):
    width = 3

    def forward(self):
        return mark()

    def encode(self, extra=0):
        return mark() + extra

    def stream(self, log):
        try:
            sent = yield mark()
            with kc.use(kernels=registry(sent)):
                yield mark()
                yield mark()
        except KeyError:
            yield -mark()
        finally:
            log.append(mark())
        return "end"

    def returns_a_generator(self):
        return (mark() for _ in range(2))

    async def serve(self):
        first = mark()
        await asyncio.sleep(0)
        return first, mark()

    async def events(self, log):
        try:
            for _ in range(3):
                await asyncio.sleep(0)
                yield mark()
        finally:
            log.append(mark())


def test_each_loaded_method_has_its_own_registry():
    model = Model()
    module = kc.Module(model)
    two, three = module.load_method("encode", kernel_registry=registry(2)), module.load_method("encode", registry(3))
    assert (two(), three(extra=10), module.load_forward()(), model.encode(), mark()) == (2, 13, 1, 1, 1)
    assert vars(model).keys() == vars(Model()).keys()


def test_the_registry_goes_wherever_the_method_is_called():
    encode = kc.Module(Model()).load_method("encode", registry(2))
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(encode).result() == 2
    with kc.use(kernels=registry(5)):
        assert (encode(), kc.Module(Model()).load_method("encode")()) == (2, 5)


@pytest.mark.parametrize(("kernels", "expected"), [((), 101), (registry(2), 102)])
def test_forward_runs_the_modules_hooks(kernels, expected):
    model = Model()
    forward = kc.Module(model).load_forward(kernels)
    model.register_forward_hook(lambda module, args, output: output + 100)
    assert forward() == expected


def test_a_generator_keeps_its_registry_and_does_not_leak_it():
    log = []
    stream = kc.Module(Model()).load_method("stream", registry(2))
    assert inspect.isgeneratorfunction(stream)
    running = stream(log)
    assert (next(running), mark(), running.send(3), mark(), next(running)) == (2, 1, 3, 1, 3)
    with pytest.raises(StopIteration, match="end"):
        next(running)
    running = stream(log)
    assert (next(running), running.throw(KeyError()), running.close(), mark(), log) == (2, -2, None, 1, [2, 2])
    assert list(kc.Module(Model()).load_method("returns_a_generator", registry(4))()) == [4, 4]


def test_a_coroutine_keeps_its_registry_and_does_not_leak_it():
    module = kc.Module(Model())
    two, three = (module.load_method("serve", registry(value)) for value in (2, 3))
    assert inspect.iscoroutinefunction(two)

    async def main():
        return await asyncio.gather(two(), three(), Model().serve())

    assert asyncio.run(main()) == [(2, 2), (3, 3), (1, 1)]
    suspended = two()
    suspended.send(None)
    assert mark() == 1
    suspended.close()


def test_an_async_generator_keeps_its_registry_and_does_not_leak_it():
    log = []

    async def main():
        events = kc.Module(Model()).load_method("events", registry(2))
        seen = [(event, mark()) async for event in events(log)]
        unfinished = events(log)
        await anext(unfinished)
        await unfinished.aclose()
        return seen

    assert (asyncio.run(main()), log) == ([(2, 1)] * 3, [2, 2])


@pytest.mark.parametrize(("name", "message"), [("encdoe", "Did you mean 'encode'"), ("width", "has int 3 there")])
def test_a_name_that_is_no_method_is_refused(name, message):
    with pytest.raises(kc.ArgumentError, match=message):
        kc.Module(Model()).load_method(name)


def negated(x):
    return -x


class Holder(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(1))
        self.loaded = kc.Module(self).load_method(name, [kc.Kernel("rms_norm", negated)])
        self.scope = kc.use(kernels=[kc.Kernel("softmax", negated)], prefer="cpu_ref")
        self.norm = kc.get_kernel("rms_norm", ["scope", "cpu"])

    def forward(self):
        return (self.norm(torch.ones(1)) * self.scale).item()

    def encode(self):
        return self.forward()


@pytest.mark.parametrize("name", ["forward", "encode"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_model_keeps_its_registries_and_uses_its_own_weights(name, duplicate):
    model = Holder(name)
    twin = duplicate(model)
    twin.scale.data *= 3
    assert (model.loaded(), twin.loaded(), duplicate(twin.loaded)()) == (-1, -3, -3)
    with twin.scope:
        assert [kc.explain(op, twin.scale.data).chosen.backend for op in ("softmax", "rms_norm")] == [
            "scope",
            "cpu_ref",
        ]


def test_a_dict_for_a_registry_is_refused_by_name():
    with pytest.raises(kc.ArgumentError, match="'kernel_registry': got a dict"):
        kc.Module(Model()).load_forward({"rms_norm": negated})
