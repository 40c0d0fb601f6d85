"""Opening the quantized layers of a model that the first release pickled.

There `weight` was a child module, and a tied layer's was a plain attribute. Pickle builds children first and tells
them nothing of their parents, so those are found as the modules that exist and have no state yet. Each is given a
`__setstate__` of its own, which pickle calls in the place of the class's.
"""

import gc
from functools import partial
from typing import Any

from torch import nn

from .._layers.packed import packed_parameter
from .._layers.replacement import RECORD
from .._torch import module_tables, state_hook_tables
from .._transformers.conventions import declare
from .._transformers.recognition import is_pretrained


def _save(*args: object) -> None:
    """Stands for the old hooks, until `_migrate` removes them."""


_load = _ignore_copy = _save


def __getattr__(name: str) -> Any:
    """Pickle asks for each name once in a load, so each load gets a class, and a list of parents, of its own."""
    if name == "Quantization":
        from .._transformers.config import Config

        return Config
    if name != "PackedWeight":
        raise AttributeError(name)
    return type(name, (_OldWeight,), {"parents": []})


class _OldWeight(nn.Module):
    parents: list[nn.Module]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.new = [packed_parameter(state["last"], state["dtype"], state["transposed"])]
        if not any("__setstate__" in vars(each) for each in self.parents):
            gc.collect()  # what an earlier load left when it failed
            self.parents[:] = [
                each for each in gc.get_objects() if issubclass(type(each), nn.Module) and not vars(each)
            ]
            for parent in self.parents:
                vars(parent)["__setstate__"] = partial(_migrate, parent, self.parents)


def _migrate(model: nn.Module, parents: list[nn.Module], state: dict[str, Any]) -> None:
    del vars(model)["__setstate__"]
    model.__setstate__(state)
    if any("__setstate__" in vars(each) for each in parents) and RECORD not in state:
        return  # a module around this one will do it
    for module in list(model.modules()):
        parameters, _, children = module_tables(module)
        for table in (children, vars(module)):
            if isinstance(table.get("weight"), _OldWeight):
                parameters["weight"] = table.pop("weight").new[0]
        for hooks in state_hook_tables(module):
            for key in [key for key, each in hooks.items() if getattr(each, "hook", each) is _save]:
                del hooks[key]
    for module in filter(is_pretrained, model.modules()):  # their ties were hidden from Transformers
        from . import loading  # noqa: F401 - it registers the quantizer that such a model carries

        vars(module).pop("_tied_weights_keys", None)
    for module in filter(is_pretrained, model.modules()):
        vars(module)["all_tied_weights_keys"] = module.get_expanded_tied_weights_keys(all_submodels=True)
    declare(model)
