"""`save_pretrained` for quantized models."""

import copy
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from .._layers.packed import codes_of
from .._layers.state_dicts import SUFFIXES, names_by_parameter
from ..stored import stored
from .conventions import cast_to_float, cast_to_half, memory_footprint, override, saving
from .loading import METHOD, Config, Quantizer
from .reports import RECORD, Record


def declare_pretrained(model: PreTrainedModel) -> None:
    """The marks by which Trainer and PEFT know a quantized model, as `from_pretrained` sets them."""
    settings = _settings(model)
    vars(model).update(is_quantized=True, quantization_method=METHOD, hf_quantizer=Quantizer(settings))
    override(model, "save_pretrained", save_pretrained)
    override(model, "get_memory_footprint", memory_footprint)
    override(model, "half", cast_to_half)
    override(model, "float", cast_to_float)
    # Other models may hold the same config, so this one gets a copy. Not a base model: it would lose touch with the
    # config of the model around it.
    if model.base_model is not model and not isinstance(getattr(model.config, "quantization_config", None), Config):
        copies: dict[int, Any] = {}
        copy.deepcopy(model.config, copies).quantization_config = settings
        for module in model.modules():
            held = vars(module)
            held |= {name: copies[id(each)] for name, each in held.items() if _is_config_among(each, copies)}


def _is_config_among(value: object, copies: dict[int, Any]) -> bool:
    return isinstance(value, PreTrainedConfig) and id(value) in copies


def _settings(model: nn.Module) -> Config:
    widths = {codes.bits for each in model.parameters() if (codes := codes_of(each))}
    record: Record = vars(model).get(RECORD, Record())
    settings = Config(bits=4 if 4 in widths or record.quantize == "int4" else 8, skip=list(record.skipped))
    settings.floats = [
        name.removesuffix(".weight")
        for name, each in model.named_parameters(remove_duplicate=False)
        if name.endswith(".weight") and not nn.parameter.is_lazy(each) and each.ndim == 2 and not codes_of(each)
    ]
    return settings


@stored
def save_pretrained(model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
    """Transformers' own, on a shallow copy of the model whose config describes the weights as they are now."""
    double: Any = object.__new__(type(model))
    # With a quantizer, it would drop the caller's `state_dict`.
    vars(double).update(vars(model), hf_quantizer=None, config=copy.copy(model.config))
    vars(double.config).pop("quantization_config", None)
    if any(map(codes_of, model.parameters())):
        double.config.quantization_config = _settings(model)
        # Conversions merge, split and permute rows, which codes do not have.
        double._weight_conversions = []
        double.state_dict = lambda: _with_undeclared_ties(model, model.state_dict())
        if kwargs.get("state_dict") is not None:
            kwargs["state_dict"] = _with_undeclared_ties(model, dict(kwargs["state_dict"]))
    token = saving.set(True)
    try:
        return type(model).save_pretrained(double, *args, **kwargs)
    finally:
        saving.reset(token)


def _with_undeclared_ties(model: PreTrainedModel, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """A state dict holds a tied weight once, and loading ties only what the config says is tied."""
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    for first, *others in names_by_parameter(model).values():
        if first + SUFFIXES["codes"] in state:
            for name in others:
                if name not in state and ties.get(name, name) != ties.get(first, first):
                    state |= {name + suffix: state[first + suffix].clone() for suffix in SUFFIXES.values()}
    return state
