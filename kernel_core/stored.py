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
    "_layers.packed": "unpickle_weight",
    "_layers.state_dicts": "load_hook save_hook",
    "_models.attention": "Attention _direct",
    "_models.attention_functions": "Eager Functions",
    "_models.conventions": "LeftToLearn Method SaveGuard cast_to_float cast_to_half convert memory_footprint train",
    "_models.linears": "Linear",
    "_models.loading": "Config Quantizer",
    "_models.mlps": "GatedMLP MLPForm",
    "_models.norms": "Norm NormForm",
    "_models.released": "PackedWeight Quantization _ignore_copy _load _save",
    "_models.replacement": "Replacement Replicator",
    "_models.reports": "ModelReport Record ReportEntry",
    "_models.rotary": "Rotary Rotation",
    "_models.route.forward": "Names Route",
    "_models.route.generation": "Generate",
    "_models.route.layers": "Parts",
    "_models.saving": "save_pretrained",
    "_plugins.records": "Kernel",
    "_profiles.report": "Tuning TuningResult",
    "_selection.policy": "Layer",
    "_selection.profiles.ranges": "Box Kind",
    "_selection.profiles.records": "Pin Profile Section",
    "_selection.settings": "_restored",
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
