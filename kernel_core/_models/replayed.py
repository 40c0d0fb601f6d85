"""Modules whose own code is recorded and replayed."""

from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

from torch.compiler import is_dynamo_compiling

from .._layers.replacement import Replacement
from .._programs.replay import Library, Replayer
from ..stored import stored
from .forms import Question
from .present import Present

_registry: ContextVar[object] = ContextVar("kernel_core.recorded_registry")  # it is only ever set in a recording


class Replayed(Replacement):
    recorded_as = "inlined"  # what the recorder calls for a part of the module that it is recording
    unpadded = False  # whether its programs may skip masked positions

    def _attach(self) -> None:
        self.share(vars(self).get("library") or Library())

    def share(self, library: Library) -> None:
        self.library = library
        self._replayer = Replayer(Replayed.recorded, library, type(self.module), self.unpadded)

    def recorded(self, /, *args: Any, **kwargs: Any) -> Any:
        token = _registry.set(self.registry)
        result = self.own(*args, **kwargs)
        _registry.reset(token)
        return result

    def inlined(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.registry is not None and self.registry is not _registry.get():
            raise LookupError("a part of it has a kernel registry of its own")
        return self.own(*args, **kwargs)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self.traced(*args, **kwargs)
        outcome = self._replayer(self, args, kwargs)
        return outcome[0] if outcome else self.as_written(*args, **kwargs)

    def traced(self, /, *args: Any, **kwargs: Any) -> Any:
        """Under `torch.compile`, where no program can run."""
        return self.own(*args, **kwargs)

    def as_written(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.own(*args, **kwargs)

    def was_replayed(self) -> bool:
        return self._replayer.last is not None

    def obstacle(self) -> str | None:
        """Why its last call ran as written."""
        is_missed = self._replayer.calls and not self.was_replayed()
        return f"it ran as written, since {self._replayer.reason}" if is_missed else None

    def describe(self) -> str:
        replayer = self._replayer
        if replayer.last is None:
            return "replayed, when it is called" if self.kind == "layer" else "replayed, by itself or with its layer"
        missed = f"{replayer.misses} of {replayer.calls} calls ran as written, the last since {replayer.reason}"
        how = f"replayed as {', '.join(replayer.last.ops) or 'torch calls'}"
        return "; ".join(filter(None, (how, replayer.last.remark, missed * bool(replayer.misses))))


class Formed(Replayed):
    """A module that came down to an op when `kernelize` saw it. Whether it still does is asked anew."""

    def share(self, library: Library) -> None:
        super().share(library)
        self._present = Present(self.module, self.question, library.shelf(type(self.module)).answers)

    def question(self) -> Question[Any]:
        raise NotImplementedError

    def present(self) -> Any:
        """Its form as it stands, or None."""
        return self._present.form()

    def traced_form(self) -> Any:
        return self._present.traced_form()


@stored
class ReplayedLayer(Replayed):
    kind = "layer"


@stored
class Attention(Replayed):
    """It serves where the layer around it cannot be replayed whole."""

    kind = "attention"

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: each for name, each in state.items() if name not in ("overrides", "calls")})


def share_recordings(replacements: Iterable[Replacement], drop_padding: bool = False) -> None:
    library = Library()
    for each in replacements:
        if isinstance(each, ReplayedLayer):
            each.unpadded = drop_padding
        if isinstance(each, Replayed):
            each.share(library)
