"""Native kernels in another process, as functions of this one: the conformance suite and its oracle stay at full speed.

Run as a script, this is that other process, for the binary at `sys.argv[1]` or else the installed one.
"""

import ctypes
import dataclasses
import importlib.machinery
import importlib.util
import inspect
import io
import os
import pickle
import subprocess
import sys
import tempfile

import torch

import kernel_core as kc

# In the order of the bits of DType in runtime/api.h.
DTYPES = [getattr(torch, name) for name in "float bfloat16 half double int8 uint8 int16 int32 int64 bool".split()]  # noqa: SIM905
LINE = 64


@dataclasses.dataclass(frozen=True)
class Variant:
    op: str
    name: str
    features: str
    runnable: bool
    parameters: str


def load_binary(path):
    loader = importlib.machinery.ExtensionFileLoader("another._native", str(path))
    return importlib.util.module_from_spec(importlib.util.spec_from_loader(loader.name, loader))


def contents(storage):
    return ctypes.string_at(storage.data_ptr(), storage.nbytes())


class Storages:
    """The storages behind a call's tensors. They travel whole, so strides, alignment and sharing are kept."""

    def __init__(self):
        self.found = []

    def index(self, tensor):
        storage = tensor.untyped_storage()
        for index, each in enumerate(self.found):
            if (each.data_ptr(), each.nbytes()) == (storage.data_ptr(), storage.nbytes()):
                return index
        self.found.append(storage)
        return len(self.found) - 1

    def take_back(self, stream):
        for storage in self.found:
            data = exactly(stream, storage.nbytes())
            ctypes.memmove(storage.data_ptr(), data, len(data))


def exactly(stream, size):
    if len(data := stream.read(size)) < size:
        raise EOFError
    return data


def filled(data, misalignment=0):
    """A storage that ends where its allocation does, which is where AddressSanitizer starts to object."""
    storage = torch.UntypedStorage(misalignment + len(data))[misalignment:]
    ctypes.memmove(storage.data_ptr(), data, len(data))
    return storage


def tensor_over(storage, dtype, *layout):
    return torch.tensor([], dtype=dtype).set_(storage, *layout)


class Process:
    """A program that runs kernels. When one brings it down, that kernel's other calls fail without being sent."""

    def __init__(self, command, env=()):
        self._command, self._env, self._crashes = [str(each) for each in command], os.environ | dict(env), {}
        self._start()

    def _start(self):
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 - closed by `stop`
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._errors)
        self._process = subprocess.Popen(self._command, env=self._env, **pipes)
        self.requests, self.replies = self._process.stdin, self._process.stdout
        try:
            self.variants = self.greeting()
        except EOFError:
            raise RuntimeError(f"{self._command} did not start: {self.stop()}") from None

    def stop(self):
        self._process.communicate()
        with self._errors:
            self._errors.seek(0)
            lines = self._errors.read().decode(errors="replace").splitlines()
        shown = [line[:200] for line in lines if "TCG doesn't support" not in line][:12]
        return " | ".join([f"exit status {self._process.returncode}", *shown])

    def function(self, variant):
        signature = inspect.signature(eval(f"lambda {variant.parameters}: None"))

        def call(*args, **kwargs):
            if variant in self._crashes:
                raise RuntimeError("an earlier case crashed")
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            try:
                return self.call(self.variants.index(variant), bound.arguments)
            except (EOFError, BrokenPipeError):
                self._crashes[variant] = self.stop()
            self._start()
            raise RuntimeError(f"the process crashed: {self._crashes[variant]}")

        call.__signature__ = signature
        return call


class Driver(Process):
    """driver.cpp, which describes the protocol."""

    def _line(self):
        if not (line := self.replies.readline()):
            raise EOFError
        return line.decode().strip()

    def greeting(self):
        rows = [line.split("|") for line in iter(self._line, "")]
        return [Variant(op, name, features, runs == "1", parameters) for op, name, features, runs, parameters in rows]

    def _values(self, name, value, storages):
        if isinstance(value, torch.Tensor):
            place = [storages.index(value), value.storage_offset() * value.itemsize, 1 << DTYPES.index(value.dtype)]
            axes = [each for axis in zip(value.shape, value.stride(), strict=True) for each in axis]
            yield name, "Tensor", *place, value.ndim, *axes
        elif dataclasses.is_dataclass(value) or isinstance(value, tuple):
            members = dict(enumerate(value)) if isinstance(value, tuple) else vars(value)
            yield name, type(value).__name__, len(members)
            for key, member in members.items():
                yield from self._values(f"{name}.{key}", member, storages)
        else:
            yield name, type(value).__name__, value

    def call(self, index, arguments):
        storages = Storages()
        values = [each for name, value in arguments.items() for each in self._values(name, value, storages)]
        self.requests.write(f"{index} {len(storages.found)} {len(values)}\n".encode())
        for storage in storages.found:
            self.requests.write(f"{storage.data_ptr() % LINE} {storage.nbytes()}\n".encode() + contents(storage))
        self.requests.write("".join(" ".join(map(str, value)) + "\n" for value in values).encode())
        self.requests.flush()
        status, _, rest = self._line().partition(" ")
        if status != "ok":
            raise ValueError(rest)
        outputs = []
        for _ in range(int(rest)):
            bit, *shape = map(int, self._line().split())
            outputs.append(torch.empty(shape, dtype=DTYPES[bit.bit_length() - 1]))
            ctypes.memmove(outputs[-1].data_ptr(), exactly(self.replies, outputs[-1].nbytes), outputs[-1].nbytes)
        storages.take_back(self.replies)
        return tuple(outputs) if len(outputs) > 1 else next(iter(outputs), None)


def send(stream, message):
    storages, text = Storages(), io.BytesIO()

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            if isinstance(value, torch.Tensor):
                return storages.index(value), value.dtype, value.storage_offset(), tuple(value.shape), value.stride()
            return None

    Pickler(text).dump(message)
    pickle.dump((text.getvalue(), [(contents(each), each.data_ptr() % LINE) for each in storages.found]), stream)
    stream.flush()
    return storages


def receive(stream):
    text, blobs = pickle.load(stream)
    storages = [filled(*each) for each in blobs]

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place):
            return tensor_over(storages[place[0]], *place[1:])

    return Unpickler(io.BytesIO(text)).load(), storages


class Interpreter(Process):
    """Another Python, with the real runtime: `serve` below."""

    def __init__(self, *, prefix=(), binary=(), env=()):
        super().__init__([*prefix, sys.executable, "-P", __file__, *binary], env)

    def greeting(self):
        return [Variant(*each) for each in receive(self.replies)[0]]

    def call(self, target, arguments):
        """`target` is a variant's index, or an op's name for the dispatcher's choice and result."""
        storages = send(self.requests, (target, dict(arguments)))
        result, _ = receive(self.replies)
        storages.take_back(self.replies)
        if isinstance(result, Exception):
            raise result
        return result


def is_runnable(function):
    try:
        function()
    except TypeError:  # the CPU is checked before the arguments
        return True
    except RuntimeError as error:
        if "this CPU cannot run" not in str(error):
            raise
    return False


def serve(binary=None):
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    variants = (load_binary(binary) if binary else importlib.import_module("kernel_core_cpu_simd._native")).variants
    send(replies, [(*row, is_runnable(fn), str(inspect.signature(fn))[1:-1]) for *row, fn in variants])
    while requests.peek(1):
        (target, arguments), storages = receive(requests)
        try:
            if isinstance(target, str):
                result = kc.explain(target, **arguments).chosen.name, getattr(kc.ops, target)(**arguments)
            else:
                result = variants[target][-1](**arguments)
        except Exception as error:
            result = error
        send(replies, result)
        replies.writelines(map(contents, storages))
        replies.flush()
    os._exit(0)  # tearing torch down takes seconds under an emulator


if __name__ == "__main__":
    serve(*sys.argv[1:])
