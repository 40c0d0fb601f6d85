"""`save_pretrained` and `from_pretrained` for quantized models, through Transformers' registry of quantizers."""

import copy
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._errors import ArgumentError
from .._quantized import LAYOUT_VERSION, QuantizedWeight, stored_shapes
from .._torch import module_tables
from . import quantizing
from .changes import kernelize
from .packed import SUFFIXES, PackedWeight, loaded
from .probes import isolated
from .quantizing import Target
from .reports import RECORD, Record
from .survey import survey

METHOD = "kernel_core"
_GROUP_SIZE = 32


def declaring(model: nn.Module, chosen: list[Target], quantize: str | None, skip: list[str]) -> Callable[[], None]:
    """Works out what Transformers must know of the quantization; the result tells it, and cannot fail."""
    layers = {layer for target in chosen for layer in target.layers}
    changes: list[tuple[nn.Module, str, object]] = []
    copies: dict[int, Any] = {}
    for prefix, module in model.named_modules():
        if not isinstance(module, PreTrainedModel) or layers.isdisjoint(module.modules()):
            continue
        changes += _untied(module, layers)
        if id(module.config) not in copies:  # the outermost model with this config
            config = copy.deepcopy(module.config, copies)  # other models may hold the same one
            inside = [
                name[len(prefix) :].lstrip(".") for name in skip if f"{name}.".startswith(prefix and f"{prefix}.")
            ]
            floats = [name for name, each in module.named_modules() if each not in layers and _holds_a_matrix(each)]
            config.quantization_config = Quantization(LAYOUT_VERSION, quantize, floats, inside, _never_tied(module))
    for module in model.modules():
        configs = [(name, value) for name, value in vars(module).items() if isinstance(value, PreTrainedConfig)]
        changes += [(module, name, copies[id(value)]) for name, value in configs if id(value) in copies]
    return lambda: _apply(changes)


def _holds_a_matrix(module: nn.Module) -> bool:
    weight = module_tables(module)[0].get("weight")
    return weight is not None and not nn.parameter.is_lazy(weight) and weight.ndim == 2


def _never_tied(model: PreTrainedModel) -> list[str]:
    """Weights that the config says are tied, and are not, as when a checkpoint held two different ones."""
    earlier = getattr(model.config, "quantization_config", None)
    ties = model.get_expanded_tied_weights_keys(all_submodels=True).items()
    apart = [name for name, source in ties if attrgetter(name)(model) is not attrgetter(source)(model)]
    return [*(earlier.untied if isinstance(earlier, Quantization) else ()), *apart]


def _untied(model: PreTrainedModel, layers: set[nn.Module]) -> list[tuple[nn.Module, str, object]]:
    """Quantized layers share their weight without Transformers' help, which would look for parameters."""

    def rest(ties: dict[str, str]) -> dict[str, str]:
        return {
            target: source
            for target, source in ties.items()
            if not (target.endswith(".weight") and model.get_submodule(target.removesuffix(".weight")) in layers)
        }

    return [
        (model, "_tied_weights_keys", rest(model.get_expanded_tied_weights_keys())),
        (model, "all_tied_weights_keys", rest(getattr(model, "all_tied_weights_keys", {}))),
    ]


def _apply(changes: list[tuple[nn.Module, str, object]]) -> None:
    for module, name, value in changes:
        vars(module)[name] = value


@register_quantization_config(METHOD)
class Quantization(QuantizationConfigMixin):
    """The "quantization_config" of a saved model's config.json.

    `floats` names the layers whose matrices are not quantized, `skip` the modules that `kernelize` is to spare, and
    `untied` the weights that the config ties in vain. The loader checks them, after the version.
    """

    def __init__(
        self,
        layout: Any = None,
        quantize: Any = None,
        floats: Any = None,
        skip: Any = None,
        untied: Any = None,
        **rest: object,
    ) -> None:
        self.quant_method: Any = METHOD
        self.layout, self.quantize, self.floats, self.skip, self.untied = layout, quantize, floats, skip, untied


@register_quantizer(METHOD)
class Loader(HfQuantizer):
    """Gives each quantized layer empty buffers under the saved names, and makes a weight of them once they are full."""

    requires_calibration = True  # Transformers then refuses to use it on a float checkpoint
    quantization_config: Quantization
    _chosen: list[tuple[Target, tuple[int, int], torch.dtype]]

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        settings = self.quantization_config
        if settings.layout != LAYOUT_VERSION or str(settings.quantize) not in quantizing.BITS:
            raise ArgumentError(
                f"from_pretrained: the weights are {settings.quantize} in layout version {settings.layout}, and this "
                f"kernel-core reads int8 and int4 in version {LAYOUT_VERSION}. Upgrade kernel-core, or quantize again."
            )
        for field in ("floats", "skip", "untied"):
            names = getattr(settings, field)
            if not isinstance(names, list) or not all(isinstance(each, str) for each in names):
                raise ArgumentError(
                    f"from_pretrained: config.json's quantization_config has {names!r} for '{field}', expected a list "
                    "of names. The file is damaged: quantize and save the model again."
                )
        devices = set((kwargs.get("device_map") or {}).values())
        if len(devices) > 1 or "disk" in devices:
            raise ArgumentError(f"from_pretrained: a quantized model loads onto one device; got {devices}")

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        settings = self.quantization_config
        # `tie_weights` does nothing while a model is being built.
        for copy_name, name in model.all_tied_weights_keys.items():
            if not any(each.endswith(copy_name) or copy_name.endswith(each) for each in settings.untied):
                path, _, attribute = copy_name.rpartition(".")
                setattr(model.get_submodule(path), attribute, model.get_parameter_or_buffer(name))
        paths = dict(model.named_modules(remove_duplicate=False))
        # A base model loads a checkpoint that was saved with a head, and the other way round.
        prefix = f"{model.base_model_prefix}."

        def present(names: list[str]) -> list[str]:
            spellings = (each for name in names for each in (name, name.removeprefix(prefix), prefix + name))
            return [name for name in dict.fromkeys(spellings) if name in paths]

        self._skip = present(settings.skip)
        skipped = {paths[name] for name in present(settings.floats)}
        found = isolated(lambda: survey(model, skipped, routes=False)).found
        chosen, _ = quantizing.targets(model, quantizing.BITS[str(settings.quantize)], found, skipped)
        layers = {layer for target in chosen for layer in target.layers}
        models = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
        _apply([change for module in models for change in _untied(module, layers)])
        self._chosen = []
        for target in chosen:
            owner, weight = target.layers[0], target.layers[0].weight
            assert isinstance(weight, torch.Tensor)
            outputs, inputs = weight.shape[:: -1 if target.transposed else 1]
            self._chosen.append((target, (outputs, inputs), weight.dtype))
            for layer in target.layers:
                del layer.weight
                if not any(True for _ in layer.buffers()):  # Transformers fills those in, such as an embedding's scale
                    vars(layer)["_is_hf_initialized"] = True
            codes, scales = stored_shapes((outputs, inputs), target.bits, _GROUP_SIZE)
            empty = {"format": ((5,), torch.int64), "codes": (codes, torch.uint8), "scales": (scales, torch.int16)}
            for name, (shape, dtype) in empty.items():
                owner.register_buffer(f"weight{SUFFIXES[name]}", torch.empty(shape, dtype=dtype, device="meta"))
            for layer in target.layers[1:]:
                vars(layer)["weight"] = weight

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> PreTrainedModel:
        weights: list[tuple[QuantizedWeight, torch.dtype, bool]] = []
        for target, shape, dtype in self._chosen:
            owner, key = target.layers[0], f"{target.name}.weight"
            tensors = {suffix: getattr(owner, f"weight{suffix}") for suffix in SUFFIXES.values()}
            needed = {key + suffix: each for suffix, each in tensors.items()}
            for layer in target.layers:
                needed |= {f"{target.name}.{name}": each for name, each in layer.named_parameters(recurse=False)}
            if absent := [name for name, each in needed.items() if not getattr(each, "_is_hf_initialized", False)]:
                raise ArgumentError(
                    f"from_pretrained: the checkpoint has no {', '.join(absent)}. Load it with the class that saved it."
                )
            weights.append((loaded(tensors, key, shape, target.bits), dtype, target.transposed))
            for suffix in filter(None, SUFFIXES.values()):
                delattr(owner, f"weight{suffix}")
        quantizing.commit([target for target, *_ in self._chosen], [PackedWeight(*each) for each in weights])
        self._chosen = []
        vars(model)[RECORD] = Record(quantize=self.quantization_config.quantize)
        # From here on it is a model like any that `kernelize` quantized, and Transformers need not guard its casts.
        del model.hf_quantizer, model.quantization_method
        vars(model)["is_quantized"] = False
        return kernelize(model, skip=self._skip)

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True
