"""A function that carries a layer: in force while its code runs, and never while it is suspended."""

import functools
import inspect
import types
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from typing import Any, TypeVar, cast

from . import scope
from .policy import Layer

_F = TypeVar("_F", bound=Callable[..., Any])


class _Carried:
    """The layers of one running call: the bound one, and those of `use` blocks that the call is suspended in."""

    def __init__(self, layer: Layer) -> None:
        self._layers = [layer]

    def run(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outer = scope.current.get()
        scope.current.set(scope.stacked(outer, reversed(self._layers)))
        try:
            return step(*args, **kwargs)
        finally:
            self._layers = scope.layers_of(scope.current.get(), down_to=outer)
            scope.current.set(outer)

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

    async def async_generator(self, inner: AsyncGenerator[Any, Any]) -> AsyncGenerator[Any, Any]:
        step = inner.asend(None)
        while True:
            try:
                item = await self._steps(step)
            except StopAsyncIteration:
                return
            try:
                step = inner.asend((yield item))
            except GeneratorExit:
                await self._steps(inner.aclose())
                raise
            except BaseException as error:
                step = inner.athrow(error)


def bound(fn: _F, layer: Layer) -> _F:
    """`fn` with `layer` on top of its caller's scope."""

    def call(*args: Any, **kwargs: Any) -> Any:
        carried = _Carried(layer)
        result = carried.run(fn, *args, **kwargs)
        # By the result, not the function: a plain method may return a generator, and a decorator may hide one.
        if isinstance(result, types.GeneratorType):
            return carried.generator(result)
        if isinstance(result, types.CoroutineType):
            return carried.coroutine(result)
        return carried.async_generator(result) if isinstance(result, types.AsyncGeneratorType) else result

    # Frameworks look at the kind of a function to decide how to call it.
    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await call(*args, **kwargs)

    def call_generator(*args: Any, **kwargs: Any) -> Any:
        return (yield from call(*args, **kwargs))

    if inspect.iscoroutinefunction(fn):
        wrapper: Callable[..., Any] = call_async
    else:
        wrapper = call_generator if inspect.isgeneratorfunction(fn) else call
    # A module's __dict__ holds its parameters and hooks, which the wrapper must not take on.
    updated = functools.WRAPPER_UPDATES if inspect.isroutine(fn) else ()
    return cast(_F, functools.update_wrapper(wrapper, fn, updated=updated))
