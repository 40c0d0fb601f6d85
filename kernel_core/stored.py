"""The names under which pickles hold our objects. Programs have no use for them.

A pickle names this module, or `kernel_core` itself, and never the file in which a class happens to stand. An object's
attributes are part of the format as well: `tests/formats/` holds the samples that must keep opening.
"""

import importlib
import importlib.abc
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

_T = TypeVar("_T")

__all__: list[str] = []

# Where each name stands today.
_HOMES = {
    "_calling.methods": "_loaded",
    "_layers.moving": "convert",
    "_layers.packed": "unpickle_frozen unpickle_weight",
    "_layers.replacement": "Installed Method Record Replacement Replicator",
    "_layers.state_dicts": "load_hook save_hook",
    "_measure.tuning.report": "Tuning TuningResult",
    "_models.linears": "Linear",
    "_models.loading": "Quantizer",
    "_models.losses": "FusedLoss Head",
    "_models.mixtures": "Experts",
    "_models.mlps": "GatedMLP MLPForm",
    "_models.norms": "Norm NormForm",
    "_models.released": "PackedWeight Quantization _ignore_copy _load _save",
    "_models.reports": "ModelReport ReportEntry",
    "_models.replayed": "Attention ReplayedLayer",
    "_models.retired": "Eager Functions Generate Names Parts Rotary Rotation Route _direct",
    "_plugins.records": "Kernel",
    "_profiles.ranges": "Box Kind",
    "_profiles.records": "Pin Profile Section",
    "_programs.replay": "Library",
    "_selection.policy": "Layer",
    "_selection.settings": "_restored",
    "_transformers.conventions": "cast_to_float cast_to_half memory_footprint",
    "_transformers.guards": "LeftToLearn SaveGuard train",
    "_transformers.saving": "save_pretrained",
    "testing._report": "Failure KernelResult Report",
}

# Pickles of the first release name these. Any that has since moved or gone stands for this module.
_RELEASED = """
    _calling _calling.methods _models _models.attention _models.attention_functions _models.checkpoints _models.linears
    _models.mlps _models.norms _models.packed _models.replacement _models.reports _models.rotary _models.route
    _models.route.forward _models.route.generation _models.route.layers _plugins _plugins.records _selection
    _selection.policy _selection.profiles _selection.profiles.ranges _selection.profiles.records _selection.settings
"""


def stored(value: _T) -> _T:
    """Marks a class or a function that pickles may hold. It needs an entry in `_HOMES`."""
    value.__module__ = __name__
    return value


def public(value: _T) -> _T:
    """Marks a class in `kernel_core.__all__`, so that pickles and messages name it there."""
    value.__module__ = "kernel_core"
    return value


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"kernel_core.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


class _ReleasedModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Last among the finders, so it is asked only for modules that do not exist."""

    def find_spec(self, name: str, *args: object, **kwargs: object) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        known = package == "kernel_core" and rest in _RELEASED.split()
        return ModuleSpec(name, self, is_package=True) if known else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = __getattr__


sys.meta_path.append(_ReleasedModules())
