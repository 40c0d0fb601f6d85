"""A function that carries a layer: in force while its code runs, and never while it is suspended."""

import functools
import inspect
import itertools
import types
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterable
from typing import Any, TypeVar, cast

from torch.compiler import is_dynamo_compiling

from .._torch import within_autograd
from . import scope
from .policy import Layer
from .recomputation import rejoin, rejoining

_F = TypeVar("_F", bound=Callable[..., Any])

# Dynamo cannot read a scope, and a graph holds only plain values, so traced ops name a bound layer by a token.
_layers: weakref.WeakValueDictionary[str, Layer] = weakref.WeakValueDictionary()
_tokens = itertools.count()


class _Traced:
    """The tokens of the bound functions that Dynamo is inside, outermost first. Only its model of this ever changes."""

    def __init__(self) -> None:
        self.tokens: tuple[str, ...] = ()


traced = _Traced()


@rejoining
def run_with_tokens(tokens: Iterable[str], fn: Callable[..., Any], /, **kwargs: Any) -> Any:
    """Call `fn` with the layers that were bound where it was traced on top of the current scope."""
    entered = scope.current.set(scope.stacked(scope.current.get(), [_layers[token] for token in tokens]))
    try:
        return fn(**kwargs)
    finally:
        scope.current.reset(entered)


class _Carried:
    """The layers of one running call: the bound one, and those of `use` blocks that the call is suspended in."""

    def __init__(self, layer: Layer, token: str) -> None:
        self._layers, self._token = [layer], token

    def run(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            # Dynamo cannot resume inside `try`: after a graph break in `step`, this frame runs uncompiled, as below.
            tokens = traced.tokens
            try:
                traced.tokens = (*tokens, self._token)
                return step(*args, **kwargs)
            finally:
                traced.tokens = tokens
        rejoined = within_autograd() and rejoin()
        outer = scope.current.get()
        scope.current.set(scope.stacked(outer, reversed(self._layers)))
        try:
            return step(*args, **kwargs)
        finally:
            self._layers = scope.layers_of(scope.current.get(), down_to=outer)
            scope.current.set(outer)
            if rejoined:
                rejoined.undo()

    def generator(self, inner: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        step: Callable[[Any], Any] = inner.send
        sent: Any = None
        while True:
            try:
                item = self.run(step, sent)
            except StopIteration as end:
                return end.value
            try:
                step, sent = inner.send, (yield item)
            except GeneratorExit:
                self.run(inner.close)
                raise
            except BaseException as error:
                step, sent = inner.throw, error

    @types.coroutine
    def _steps(self, inner: Awaitable[Any]) -> Generator[Any, Any, Any]:
        return (yield from self.generator(inner.__await__()))

    async def coroutine(self, inner: Awaitable[Any]) -> Any:
        return await self._steps(inner)


def _carrying_async_generators(
    start: Callable[..., tuple[_Carried, AsyncGenerator[Any, Any]]],
) -> Callable[..., AsyncGenerator[Any, Any]]:
    """An async generator function that delegates to what `start` returns; Python has no `yield from` for it."""

    async def delegate(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        carried, inner = start(*args, **kwargs)
        step = inner.asend(None)
        while True:
            try:
                item = await carried.coroutine(step)
            except StopAsyncIteration:
                return
            try:
                step = inner.asend((yield item))
            except GeneratorExit:
                await carried.coroutine(inner.aclose())
                raise
            except BaseException as error:
                step = inner.athrow(error)

    return delegate


def bound(fn: _F, layer: Layer) -> _F:
    """`fn` with `layer` on top of its caller's scope."""
    token = str(next(_tokens))
    _layers[token] = layer

    def call(*args: Any, **kwargs: Any) -> Any:
        carried = _Carried(layer, token)
        result = carried.run(fn, *args, **kwargs)
        # By the result, not the function: a plain method may return a generator, and a decorator may hide one.
        if isinstance(result, types.GeneratorType):
            return carried.generator(result)
        if isinstance(result, types.CoroutineType):
            return carried.coroutine(result)
        if isinstance(result, types.AsyncGeneratorType):
            return _carrying_async_generators(lambda: (carried, result))()
        return result

    # Dynamo keeps its compiled versions, and their limit, per code object.
    call.__code__ = call.__code__.replace()

    # Frameworks look at the kind of a function to decide how to call it.
    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await call(*args, **kwargs)

    def call_generator(*args: Any, **kwargs: Any) -> Any:
        return (yield from call(*args, **kwargs))

    if inspect.iscoroutinefunction(fn):
        wrapper: Callable[..., Any] = call_async
    elif inspect.isasyncgenfunction(fn):
        wrapper = _carrying_async_generators(lambda *args, **kwargs: (_Carried(layer, token), fn(*args, **kwargs)))
    else:
        wrapper = call_generator if inspect.isgeneratorfunction(fn) else call
    # A module's __dict__ holds its parameters and hooks, and a compiled function's holds Dynamo's marks.
    plain = inspect.isroutine(fn) and not hasattr(fn, "get_compiler_config")
    updated = functools.WRAPPER_UPDATES if plain else ()
    return cast(_F, functools.update_wrapper(wrapper, fn, updated=updated))
