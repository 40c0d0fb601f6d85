"""Makes the interpreter several times faster, which is what lets the whole conformance suite run in CI.

Most of its time goes to checking types, and that gives the same steps whenever the types are the same. So the steps
that one of the language's functions asks of the NumPy builder are recorded once, and replayed on later values.
"""

import copy
from collections.abc import Callable, Hashable
from typing import Any


class _Slot(int):
    """A step's argument that is a value: its place among the inputs and the results so far."""


class _Recorder:
    def __init__(self, builder: Any, handle_type: type, inputs: list[Any]) -> None:
        self._builder, self._handle_type, self.values = builder, handle_type, inputs
        self.steps: list[tuple[Any, list[Any]]] = []

    def slot(self, value: Any) -> Any:
        if not isinstance(value, self._handle_type):
            return value
        return _Slot(next(index for index, each in enumerate(self.values) if each is value))

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._builder, name)

        def step(*args: Any) -> Any:
            result = member(*args)
            if name.startswith("create_") or isinstance(result, self._handle_type):
                self.steps.append((member, [self.slot(each) for each in args]))
                self.values += result if isinstance(result, tuple) else [result]
            return result

        return step if callable(member) else member


def install(interpreter: Any) -> None:
    """Call before the interpreter patches the language."""
    tl, semantic, builder = interpreter.tl, interpreter.interpreter_semantic, interpreter.interpreter_builder
    interpreter._get_np_dtype = _by_identity(interpreter._get_np_dtype)
    interpreter.TensorHandle.__post_init__ = lambda self: None

    def kind(value: Any, handles: list[Any]) -> Any:
        if type(value) is tl.tensor:
            handles.append(value.handle)
            if not hasattr(value, "kind"):
                value.kind = str(value.type)
            return value.kind
        if isinstance(value, (tuple, list, tl.tuple)):
            return tuple([kind(each, handles) for each in value])
        return type(value), str(value)

    def apart(value: Any) -> Any:
        """`x * x` must be recorded with two inputs, as `x * y` has."""
        return holding(value, copy.copy(value.handle)) if type(value) is tl.tensor else value

    def holding(like: Any, handle: Any) -> Any:
        tensor = object.__new__(tl.tensor)
        vars(tensor).update(vars(like), handle=handle)
        return tensor

    def replayed(function: Callable[..., Any]) -> Callable[..., Any]:
        recordings: dict[Hashable, Any] = {}

        def call(*args: Any, _semantic: Any = None, **kwargs: Any) -> Any:
            if semantic.builder is not builder:  # within another recording
                return function(*args, **kwargs, _semantic=semantic)
            values: list[Any] = []
            key = *[kind(each, values) for each in (*args, *kwargs.values())], *kwargs
            if key not in recordings:
                return record(key, [apart(each) for each in args], {name: apart(each) for name, each in kwargs.items()})
            steps, like, place = recordings[key]
            for member, arguments in steps:
                result = member(*[values[each] if type(each) is _Slot else each for each in arguments])
                values += result if type(result) is tuple else [result]
            return holding(like, values[place])

        def record(key: Hashable, args: list[Any], kwargs: dict[str, Any]) -> Any:
            inputs: list[Any] = []
            kind((*args, *kwargs.values()), inputs)
            semantic.builder = recorder = _Recorder(builder, interpreter.TensorHandle, inputs)
            try:
                result = function(*args, **kwargs, _semantic=semantic)
            finally:
                semantic.builder = builder
            if type(result) is tl.tensor:
                kind(result, [])
                place = next(index for index, each in enumerate(recorder.values) if each is result.handle)
                recordings[key] = recorder.steps, holding(result, None), place
            return result

        return call

    interpreter._patch_attr = lambda owner, name, member, _, scope: scope.set_attr(owner, name, replayed(member))


def _by_identity(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    known: dict[int, tuple[Any, Any]] = {}  # holds the argument, so that its address is not used again

    def call(argument: Any) -> Any:
        if id(argument) not in known:
            known[id(argument)] = argument, function(argument)
        return known[id(argument)][1]

    return call
