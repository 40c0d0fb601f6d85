"""`from_pretrained` for quantized models, through Transformers' registry of quantizers."""

import re
from collections.abc import Callable, Mapping
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps, PrefixChange, WeightConverter
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.base import HfQuantizer

from .._errors import ArgumentError
from .._layers.packed import PackedWeight, packed_parameter
from .._layers.replacement import RECORD, Record
from .._layers.state_dicts import SUFFIXES, stacked_shape, stored_matrix
from .._transformers.config import METHOD, Config
from .._transformers.conventions import declare
from .._transformers.experts import STACKS
from .._transformers.recognition import is_pretrained
from ..stored import stored
from . import quantizing
from .changes import change, named_by
from .linears import Linear
from .survey import survey


class _Step(ConversionOps):
    """A step of Transformers' loading, which would bury its errors in a report."""

    def __init__(self, work: Callable[[str, dict[str, Tensor]], dict[str, Tensor]], errors: list[Exception]) -> None:
        self.work, self.errors = work, errors

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        tensors = {name: each[0] if isinstance(each, list) else each for name, each in input_dict.items()}
        key = kwargs["full_layer_name"]
        try:
            return self.work(key, tensors)
        except ArgumentError as error:
            self.errors.append(ArgumentError(f"from_pretrained: {error}"))
            return {key: torch.empty_like(kwargs["model"].get_parameter_or_buffer(key), device="cpu")}


@stored
@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    """A quantized file decides for itself which layers are quantized. A float one is rounded as `kernelize` would."""

    quantization_config: Config

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        devices = kwargs.get("device_map")
        if isinstance(devices, Mapping) and (len(set(devices.values())) > 1 or "disk" in devices.values()):
            raise ArgumentError(
                f"from_pretrained: a quantized model loads onto one device; got {set(devices.values())}"
            )

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        settings = self.quantization_config
        self._model = model
        self._errors: list[Exception] = []
        self._shapes = {key: each.shape for key, each in model.named_parameters()}
        self._kept_wide = model._get_dtype_plan(cast(torch.dtype, model.config.dtype))
        paths = dict(model.named_modules(remove_duplicate=False))
        if self.pre_quantized:  # a base model loads a checkpoint that was saved with a head, and the other way round
            prefix = f"{model.base_model_prefix}."
            spellings = (each for name in settings.skip for each in (name, name.removeprefix(prefix), prefix + name))
            self._skip = [name for name in dict.fromkeys(spellings) if name in paths]
        else:
            self._skip = named_by(settings.skip, paths)
        self._found = survey(model, only_linears=self.pre_quantized).found
        self._early: dict[str, quantizing.Target] = {}
        if not self.pre_quantized:
            skipped = {each for name in self._skip for each in paths[name].modules()}
            # These wait for `kernelize`: ties are made last, and the vocabulary's fate depends on other weights.
            late = {name for pair in model.all_tied_weights_keys.items() for name in pair}
            chosen, _ = quantizing.targets(model, settings.bits, self._found, skipped)
            self._early = {each.key: each for each in chosen if each.key not in late and not each.vocabulary}

    def update_weight_conversions(self, weight_conversions: list[Any], model: object = None) -> list[Any]:
        if not self.pre_quantized:
            return weight_conversions
        if self.quantization_config.version > 1:
            weight_conversions = [each for each in weight_conversions if isinstance(each, PrefixChange)]
        step = _Step(self._assembled, self._errors)
        names = ["weight", *(STACKS if self.quantization_config.version > 1 else ())]
        ours = [WeightConverter([f"{name}{suffix}$" for suffix in SUFFIXES.values()], name, [step]) for name in names]
        return [*weight_conversions, *ours]

    def _assembled(self, key: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        by_key = {key + "".join(re.findall("_codes|_scales", name)): each for name, each in tensors.items()}
        if by_key.keys() == {key} and (by_key[key].is_floating_point() or not self._held(key).is_floating_point()):
            return by_key
        if absent := [key + suffix for suffix in SUFFIXES.values() if key + suffix not in by_key]:
            raise ArgumentError(f"the checkpoint has no {', '.join(absent)}")
        matrix, layer = stored_matrix(by_key, key), self._model.get_submodule(key.rpartition(".")[0])
        assert matrix is not None
        if (held := self._held(key)).ndim == 3 and key.endswith(STACKS):
            if matrix.shape != stacked_shape(held):
                raise ArgumentError(
                    f"size mismatch for {key}: the checkpoint has {list(matrix.shape)}, expected the "
                    f"{list(stacked_shape(held))} of {len(held)} experts"
                )
            return {key: packed_parameter(matrix, self._dtype(key), False, len(held))}
        linear = self._found.get(layer)
        if not isinstance(linear, Linear) and not isinstance(layer, (nn.Linear, nn.Embedding)):
            raise ArgumentError(f"{key} is quantized, and its {type(layer).__name__} is no linear layer or embedding")
        weight = packed_parameter(matrix, self._dtype(key), isinstance(linear, Linear) and linear.transposed)
        return {key: weight}

    def param_needs_quantization(self, model: PreTrainedModel, param_name: str, **kwargs: Any) -> bool:
        return param_name in self._early

    def get_quantize_ops(self) -> ConversionOps:
        return _Step(self._rounded, self._errors)

    def _rounded(self, first: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        for key in tensors.keys() & self._early.keys():
            # Transformers checks no shape that a quantizer is to see.
            if (shape := tensors[key].shape) != (expected := self._held(key).shape):
                raise ArgumentError(f"{key} has the shape {list(shape)} in the checkpoint, expected {list(expected)}")
            tensors[key] = self._early[key].rounded(tensors[key])
        return tensors

    def _held(self, key: str) -> Tensor:
        held: Tensor = self._model.get_parameter_or_buffer(key)
        return held

    def _dtype(self, key: str) -> torch.dtype:
        """A half-precision T5, for one, keeps some layers in float32."""
        wide = (dtype for glob, dtype in self._kept_wide.items() if re.search(glob.replace("*", ".*"), key))
        return next(wide, self._held(key).dtype)

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> PreTrainedModel:
        settings: Any = self.quantization_config
        if self._errors:
            raise self._errors[0]
        for key, each in model.named_parameters():  # not every Transformers compares them where there is a quantizer
            if each.shape != (expected := self._shapes.get(key, each.shape)):
                raise ArgumentError(
                    f"from_pretrained: size mismatch for {key}: the checkpoint has {list(each.shape)}, "
                    f"expected {list(expected)}"
                )
        self._found, self._early, self._shapes = {}, {}, {}
        # Some layers take another path on this mark, for weights that cannot be read. Ours can.
        for module in filter(is_pretrained, model.modules()):
            vars(module.config).pop("_is_quantized", None)
        if not self.pre_quantized:
            return change(model, settings.quantize, self._skip, None)
        _require_all_layers(model, settings)
        vars(model)["_weight_conversions"] = []  # ours cannot be undone, and the rest would not be saved with codes
        vars(model)[RECORD] = Record(quantize=settings.quantize)
        return change(model, None, self._skip, None)

    def _dequantize(self, model: PreTrainedModel, dtype: torch.dtype | None = None) -> PreTrainedModel:
        floats: dict[Tensor, Tensor] = {
            each: each.ordinary().requires_grad_() for each in model.parameters() if isinstance(each, PackedWeight)
        }
        for module in model.modules():
            for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                if parameter in floats:
                    setattr(module, name, floats[parameter])
        declare(model)
        return model

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        """With an adapter. Trainer refuses the model without one."""
        return True


def _require_all_layers(model: PreTrainedModel, settings: Config) -> None:
    """Transformers draws missing weights at random, which is right only for the new head of another class."""
    if model.config.architectures != [type(model).__name__]:
        return
    for key, weight in model.named_parameters():
        was_quantized = key.endswith(".weight") and weight.ndim == 2 and key[: -len(".weight")] not in settings.floats
        was_quantized |= key.endswith(STACKS) and weight.ndim == 3
        if was_quantized and not getattr(weight, "_is_hf_initialized", False):
            raise ArgumentError(f"from_pretrained: the checkpoint has no {key}, or has it in another shape")
