"""What pickled models hold of the fast route, which replayed layers have taken the place of."""

from typing import Any

from .._layers.replacement import Replacement, install
from ..stored import stored
from .replayed import ReplayedLayer, share_recordings


class _Inert:
    def __init__(self, *args: object, **kwargs: object) -> None:
        pass


Eager = Functions = Names = Parts = Rotation = _direct = _Inert


@stored
class Rotary(Replacement):
    """It runs the module's own code, until `kernelize` or `restore` takes it away."""

    reported = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: state[name] for name in ("module", "registry") if name in state})


@stored
class Generate(Rotary):
    attribute = "generate"


@stored
class Route(Rotary):
    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickle has built the decoder's layers by now."""
        super().__setstate__(state)
        layers = [ReplayedLayer(each.layer) for each in state.get("parts", ()) if not each.opaque]
        share_recordings(layers)
        for each in layers:
            each.carry(self.registry)
            install(each)
