"""`save_pretrained` for quantized models."""

import copy
from typing import TYPE_CHECKING, Any

from torch import Tensor

from .._layers.packed import codes_of
from .._layers.state_dicts import SUFFIXES, names_by_parameter
from ..stored import stored
from .guards import saving

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def mark_config(model: "PreTrainedModel") -> None:
    """The marks by which Trainer and PEFT know a quantized model, as `from_pretrained` sets them."""
    from transformers import PreTrainedConfig
    from transformers.quantizers.auto import AutoHfQuantizer

    from .config import METHOD, Config, config_of

    settings = config_of(model)
    vars(model).update(
        is_quantized=True, quantization_method=METHOD, hf_quantizer=AutoHfQuantizer.from_config(settings)
    )
    # Other models may hold the same config, so this one gets a copy. Not a base model: it would lose touch with the
    # config of the model around it.
    if model.base_model is not model and not isinstance(getattr(model.config, "quantization_config", None), Config):
        copies: dict[int, Any] = {}
        copy.deepcopy(model.config, copies).quantization_config = settings
        for module in model.modules():
            configs = {name: each for name, each in vars(module).items() if isinstance(each, PreTrainedConfig)}
            vars(module).update({name: copies.get(id(each), each) for name, each in configs.items()})


@stored
def save_pretrained(model: "PreTrainedModel", *args: Any, **kwargs: Any) -> Any:
    """Transformers' own, on a shallow copy of the model whose config describes the weights as they are now."""
    from .config import config_of

    double: Any = object.__new__(type(model))
    # With a quantizer, it would drop the caller's `state_dict`.
    vars(double).update(vars(model), hf_quantizer=None, config=copy.copy(model.config))
    vars(double.config).pop("quantization_config", None)
    if any(map(codes_of, model.parameters())):
        double.config.quantization_config = config_of(model)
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


def _with_undeclared_ties(model: "PreTrainedModel", state: dict[str, Tensor]) -> dict[str, Tensor]:
    """A state dict holds a tied weight once, and loading ties only what the config says is tied."""
    ties = model.get_expanded_tied_weights_keys(all_submodels=True)
    for first, *others in names_by_parameter(model).values():
        if first + SUFFIXES["codes"] in state:
            for name in others:
                if name not in state and ties.get(name, name) != ties.get(first, first):
                    state |= {name + suffix: state[first + suffix].clone() for suffix in SUFFIXES.values()}
    return state
