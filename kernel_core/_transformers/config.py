"""The "quantization_config" of a model that we have quantized."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

from torch import nn
from transformers.quantizers.auto import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._errors import ArgumentError, as_list, bad_argument, kind_of
from .._layers.packed import BITS, codes_of
from .._layers.replacement import RECORD, Record
from .._quantized import LAYOUT_VERSION

METHOD = "kernel_core"
# In version 1 the keys went through Transformers' conversions. From 2 on they are the model's own.
VERSION = 2
_LISTS = ("floats", "skip")


@register_quantization_config(METHOD)
class Config(QuantizationConfigMixin):
    """`from_pretrained(name, quantization_config=Config(bits=4))` rounds each layer as it is read.

    The result is that of `kernelize(model, quantize="int4", skip=skip)`. `skip` takes names and wildcards.
    """

    version: Any = 1

    def __init__(self, bits: int = 8, *, skip: str | Iterable[str] = ()) -> None:
        if type(bits) is not int or bits not in BITS.values():
            raise bad_argument("bits", kind_of(bits), "8 or 4", of="Config")
        names = as_list(skip)
        for name in names:
            if not isinstance(name, str):
                raise bad_argument("skip", kind_of(name), "modules' names", of="Config")
        self.quant_method: Any = METHOD
        self.version, self.layout, self.quantize, self.skip = VERSION, LAYOUT_VERSION, f"int{bits}", names
        self.floats: list[str] = []  # in a saved model: the layers whose matrices are not quantized

    @property
    def bits(self) -> int:
        return BITS[self.quantize]

    @classmethod
    def from_dict(cls, config_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Self:
        """The "quantization_config" of a saved model's config.json."""
        config = cls()
        fields = {name: config_dict.get(name) for name in ("layout", "quantize", *_LISTS)}
        vars(config).update(fields, version=config_dict.get("version", 1))
        if config.layout != LAYOUT_VERSION or str(config.quantize) not in BITS:
            raise ArgumentError(
                f"from_pretrained: the weights are {config.quantize} in layout version {config.layout}, and this "
                f"kernel-core reads int8 and int4 in version {LAYOUT_VERSION}. Upgrade kernel-core, or quantize again."
            )
        if config.version not in range(1, VERSION + 1):
            raise ArgumentError(
                f"from_pretrained: the checkpoint has version {config.version}, and this kernel-core reads versions 1 "
                f"to {VERSION}. Upgrade kernel-core."
            )
        for field in _LISTS:
            if not isinstance(names := fields[field], list) or not all(isinstance(each, str) for each in names):
                raise ArgumentError(
                    f"from_pretrained: config.json's quantization_config has {names!r} for '{field}', expected a list "
                    "of names. The file is damaged: quantize and save the model again."
                )
        return config


Config.__module__ = "kernel_core.hf_quantizer"


def config_of(model: nn.Module) -> Config:
    """For its weights as they are now."""
    widths = {codes.bits for each in model.parameters() if (codes := codes_of(each))}
    record: Record = vars(model).get(RECORD, Record())
    settings = Config(bits=4 if 4 in widths or record.quantize == "int4" else 8, skip=list(record.skipped))
    settings.floats = [
        name.removesuffix(".weight")
        for name, each in model.named_parameters(remove_duplicate=False)
        if name.endswith(".weight") and not nn.parameter.is_lazy(each) and each.ndim == 2 and not codes_of(each)
    ]
    return settings
