"""Changing a model, and changing it back: all of it, or nothing."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from torch import nn

from .._errors import ArgumentError, as_list, bad_argument, did_you_mean, kind_of
from .._layers.freezing import freezing, thawing
from .._layers.packed import BITS, codes_of, is_frozen
from .._layers.replacement import RECORD, Record, Replacement, install, is_patched, replacement_in, replacements_on
from .._selection.settings import Use
from .._torch import module_tables, state_hook_tables
from .._transformers.conventions import declare
from .._transformers.experts import STACKS
from . import quantizing
from .freezing import targets
from .losses import fusing
from .replayed import share_recordings
from .survey import survey

_M = TypeVar("_M", bound=nn.Module)
Skip = str | type[nn.Module] | nn.Module


def change(
    model: _M,
    quantize: str | None,
    skip: Skip | Iterable[Skip],
    registry: Use | None,
    freeze: bool = False,
    drop_padding: bool | None = None,
    fused_loss: bool | None = None,
) -> _M:
    earlier: Record = vars(model).get(RECORD, Record())
    registry = registry or earlier.registry
    drop_padding = earlier.drop_padding if drop_padding is None else drop_padding
    was_fused = any(vars(module).get(RECORD, Record()).fused_loss for module in model.modules())
    fused_loss = was_fused if fused_loss is None else fused_loss
    paths = dict(model.named_modules(remove_duplicate=False))
    spared = named_by(skip, paths) or [name for name in earlier.skipped if name in paths]
    named = {each for name in spared for each in paths[name].modules()}
    skipped = {each for each in named if not is_quantized(each)}

    seen = survey(model, skipped)
    fused = fusing(model, seen.found, skipped, asked=not was_fused) if fused_loss else []
    chosen, kept = quantizing.targets(model, BITS[quantize], seen.found, skipped) if quantize else ([], {})
    packed = quantizing.prepared(chosen, quantize) if quantize else []
    to_freeze, thawed = targets(model, seen.found, named) if freeze else ([], {})
    frozen = [(each.layers[0], each.transposed) for each in to_freeze]
    frozen += [(each.places[0][0], each.transposed) for each in chosen if is_frozen(each.weight)]

    taken = skipped | {each.module for each in fused}
    replacements = [each for each in seen.found.values() if each.module not in taken] + fused
    forwards = [each for each in replacements if each.module is model and each.attribute == "forward"]
    if registry and not forwards and not is_patched(model):
        replacements.append(Replacement(model))
    for replacement in replacements:
        replacement.carry(registry)
    names = {module: name for name, module in model.named_modules()}
    left = {key: reason for key, reason in seen.left.items() if key[0] not in skipped}
    left |= {(module, "quantization"): reason for module, reason in kept.items()}
    left |= {(module, "freezing"): reason for module, reason in thawed.items()}
    left |= {(paths[name], ""): "skipped" for name in spared if paths[name] in skipped}
    reasons = tuple((names[module], subject, reason) for (module, subject), reason in left.items())
    quantized_to = quantize if chosen else earlier.quantize
    record = Record(reasons, tuple(spared), quantized_to, registry, drop_padding, fused_loss)

    with _all_or_none(model), thawing(model, named):
        quantizing.commit(chosen, packed)
        with freezing(model, frozen):
            _install(model, replacements, {model: record})
    return model


def undo(model: _M) -> _M:
    records = {module: vars(module)[RECORD] for module in model.modules() if RECORD in vars(module)}
    quantized = [
        copy.copy(each) for module in filter(is_quantized, model.modules()) for each in replacements_on(module)
    ]
    for replacement in quantized:
        replacement.carry(None)
    with _all_or_none(model), thawing(model, model.modules()):
        kept = {module: Record(quantize=each.quantize) for module, each in records.items() if each.quantize}
        _install(model, quantized, kept)
    return model


@contextmanager
def _all_or_none(model: nn.Module) -> Iterator[None]:
    """Puts every module back as it was if the block is cut short, as by Ctrl-C."""
    tables: list[tuple[dict[Any, Any], dict[Any, Any]]] = [
        (table, table.copy())
        for module in model.modules()
        for table in (vars(module), module_tables(module)[0], *state_hook_tables(module))
    ]
    try:
        yield
    except BaseException:
        for table, before in tables:
            table.clear()
            table.update(before)
        raise


def _install(model: nn.Module, replacements: list[Replacement], records: dict[nn.Module, Record]) -> None:
    """In the place of all that earlier calls left."""
    for module in model.modules():
        vars(module).pop(RECORD, None)
        for name, value in list(vars(module).items()):
            if (old := replacement_in(value)) is None:
                continue
            if name == old.attribute:
                del vars(module)[name]
            else:  # another library has wrapped ours, and keeps it under this name
                vars(module)[name] = getattr(type(module), old.attribute).__get__(module)
    share_recordings(replacements, records.get(model, Record()).drop_padding)
    for replacement in replacements:
        install(replacement)
    for module, record in records.items():
        vars(module)[RECORD] = record
    declare(model)


def is_quantized(module: nn.Module) -> bool:
    return any(codes_of(module_tables(module)[0].get(name)) for name in ("weight", *STACKS))


def named_by(skip: Skip | Iterable[Skip], paths: dict[str, nn.Module]) -> list[str]:
    """The full names of the modules to spare. A name matches from any dot on, and may hold wildcards."""
    listed = [skip] if isinstance(skip, nn.Module) else as_list(skip)
    names: list[str] = []
    for each in listed:
        if isinstance(each, str):
            matches = [path for path in paths if fnmatchcase(path, each) or fnmatchcase(path, f"*.{each}")]
            hint = did_you_mean(each, {*paths, *(path.rpartition(".")[2] for path in paths)})
        elif isinstance(each, type) and issubclass(each, nn.Module):
            matches, hint = [path for path, module in paths.items() if isinstance(module, each)], ""
        elif isinstance(each, nn.Module):
            matches, hint = [path for path, module in paths.items() if module is each], ""
        else:
            raise bad_argument("skip", kind_of(each), "modules, their names or their classes", of="kernelize")
        if not matches:
            shown = f"this {type(each).__name__}" if isinstance(each, nn.Module) else repr(each)
            raise ArgumentError(f"kernelize: argument 'skip': {shown} matches no module of the model.{hint}")
        names += matches
    return list(dict.fromkeys(names))
