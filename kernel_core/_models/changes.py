"""`kernelize` and `restore`."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any, Literal, TypeVar

from torch import nn

from .._errors import ArgumentError, bad_argument, did_you_mean, kind_of, warn_caller
from .._layers.packed import codes_of
from .._selection.settings import Kernels, Use, layer_of
from .._torch import module_tables, state_hook_tables
from . import quantizing
from .conventions import declare
from .pretrained import holds_pretrained, transformers_problem
from .probes import isolated
from .replacement import Replacement, install, is_patched, replacements_on
from .reports import RECORD, Record, checked_model
from .survey import survey

_M = TypeVar("_M", bound=nn.Module)
Skip = str | type[nn.Module] | nn.Module


def kernelize(
    model: _M,
    *,
    quantize: Literal["int8", "int4"] | None = None,
    skip: Skip | Iterable[Skip] = (),
    kernel_registry: Kernels = (),
) -> _M:
    """Change this one model, in place, to call ops, and return it. `report` tells what was done.

    `quantize` rounds the weights of linear layers and frees the float ones, for good. `skip` spares modules, with all
    that is inside them: give names ("lm_head", "layers.0", "*.down_proj"), classes or the modules themselves.
    `kernel_registry` ranks ahead of every other kernel while this model runs.

    A second call looks the model over again, and keeps the earlier `skip` and `kernel_registry` unless it has its own.
    """
    checked_model(model, "kernelize")
    inner = getattr(model, "_orig_mod", None)  # torch.compile's wrapper
    if isinstance(inner, nn.Module):
        kernelize(inner, quantize=quantize, skip=skip, kernel_registry=kernel_registry)
        return model
    if quantize is not None and (not isinstance(quantize, str) or quantize not in quantizing.BITS):
        raise bad_argument("quantize", kind_of(quantize), "'int8', 'int4' or None", of="kernelize")
    earlier: Record = vars(model).get(RECORD, Record())
    if quantize and earlier.quantize not in (None, quantize) and any(map(_is_quantized, model.modules())):
        raise ArgumentError(
            f"kernelize: the model is already quantized to {earlier.quantize}, so it cannot become {quantize}. "
            "Load the float model again."
        )
    if holds_pretrained(model) and (problem := transformers_problem()):
        if quantize:
            raise ArgumentError(f"kernelize: cannot quantize this model: {problem}")
        warn_caller(f"kernelize can replace only some of this model, which will be slower: {problem}", UserWarning)
    layer = layer_of("kernelize", kernels=kernel_registry)
    registry = Use(layer) if layer.kernels else earlier.registry
    paths = dict(model.named_modules(remove_duplicate=False))
    spared = named_by(skip, paths) or [name for name in earlier.skipped if name in paths]
    skipped = {each for name in spared for each in paths[name].modules() if not _is_quantized(each)}

    seen = isolated(lambda: survey(model, skipped))
    chosen, kept = quantizing.targets(model, quantizing.BITS[quantize], seen.found, skipped) if quantize else ([], {})
    packed = quantizing.prepared(chosen, quantize) if quantize else []

    replacements = [each for each in (*seen.found.values(), *seen.routes) if each.module not in skipped]
    forwards = [each for each in replacements if each.module is model and each.attribute == "forward"]
    if registry and not forwards and not is_patched(model):
        replacements.append(Replacement(model))
    for replacement in replacements:
        replacement.carry(registry)
    names = {module: name for name, module in model.named_modules()}
    left = {key: reason for key, reason in seen.left.items() if key[0] not in skipped}
    left |= {(module, "quantization"): reason for module, reason in kept.items()}
    left |= {(paths[name], ""): "skipped" for name in spared if paths[name] in skipped}
    reasons = tuple((names[module], subject, reason) for (module, subject), reason in left.items())
    record = Record(reasons, tuple(spared), quantize if chosen else earlier.quantize, registry)

    with _all_or_none(model):
        quantizing.commit(chosen, packed)
        _install(model, replacements, {model: record})
    return model


def restore(model: _M) -> _M:
    """Undo `kernelize`, and return the model. Quantized layers stay quantized."""
    checked_model(model, "restore")
    records = {module: vars(module)[RECORD] for module in model.modules() if RECORD in vars(module)}
    quantized = [
        copy.copy(each) for module in filter(_is_quantized, model.modules()) for each in replacements_on(module)
    ]
    for replacement in quantized:
        replacement.carry(None)
    with _all_or_none(model):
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
    for table, before in tables:
        for name, old in before.items():
            if isinstance(old, Replacement) and table.get(name) is not old:
                old.carry(None)  # which ends a cycle, so that the weights a route holds go at once


def _install(model: nn.Module, replacements: list[Replacement], records: dict[nn.Module, Record]) -> None:
    """In the place of all that earlier calls left."""
    for module in model.modules():
        vars(module).pop(RECORD, None)
        for name, old in [each for each in vars(module).items() if isinstance(each[1], Replacement)]:
            if name == old.attribute:
                del vars(module)[name]
            else:  # another library has wrapped ours, and keeps it under this name
                vars(module)[name] = getattr(type(module), old.attribute).__get__(module)
    for replacement in replacements:
        install(replacement)
    for module, record in records.items():
        vars(module)[RECORD] = record
    declare(model)


def _is_quantized(module: nn.Module) -> bool:
    return codes_of(module_tables(module)[0].get("weight")) is not None


def named_by(skip: Skip | Iterable[Skip], paths: dict[str, nn.Module]) -> list[str]:
    """The full names of the modules to spare. A name matches from any dot on, and may hold wildcards."""
    listed = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, (str, nn.Module)) else [skip]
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
