"""A call as people type it, such as `512x4096:bf16 weight=4096 eps=1e-5`, read into specs and plain values."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from .._errors import ArgumentError, bad_argument, did_you_mean
from .._ops.arguments import Arguments, items, map_items
from .._ops.op import Op
from .._ops.parameters import Parameter
from .._specs import QuantizedSpec, TensorSpec, contiguous_strides, dtype_name, parsed_device

SYNTAX = """\
Arguments come by position or as NAME=VALUE. A tensor is a shape and options:
  512x4096:bf16     a dtype: f16, bf16, f32, f64, i8, i64, bool or torch's name
  512x4096:T        stored with its last two dimensions swapped
  8x64:strides=0x1  strides, in elements
  8x64:align=4      the data's alignment, in bytes
  8x64:grad         requires_grad
  8x64:cuda:1       a device; 8x64:pinned is pinned host memory
  64x64:frozen      as kernel_core.freeze leaves it
  scalar            no dimensions
  64x64:int4        a quantized weight, int8 or int4; add :group=64
A tensor without a dtype or a device takes the first that is typed.
Other values: 1e-5, true, none, gelu; lists are 1,2,3 and 8x4+8x2."""

_SHORT_DTYPES = {
    "bf16": torch.bfloat16,
    "bool": torch.bool,
    "u8": torch.uint8,
    **{f"{prefix}{bits}": getattr(torch, f"float{bits}") for prefix in ("f", "fp") for bits in (16, 32, 64)},
    **{f"i{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
}
_BITS = {"int8": 8, "i8": 8, "q8": 8, "int4": 4, "i4": 4, "q4": 4}
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_TENSOR_OPTIONS = ("T", "strides=", "align=", "grad", "pinned", "frozen")
_NAMED = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)


def add_call_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class, parser.epilog = argparse.RawDescriptionHelpFormatter, SYNTAX
    parser.add_argument("arguments", nargs="*", default=[], metavar="ARGUMENT", help="the op's arguments; see below")
    parser.add_argument("--dtype", type=floating_dtype, help="of floating tensors typed without one")
    parser.add_argument("--device", type=_device_option, help="of tensors typed without one")
    parser.add_argument(
        "--backend", type=lambda text: text.split(","), action="extend", metavar="NAMES", help="only these backends"
    )


def _dtype(text: str) -> torch.dtype | None:
    name = text.lower().removeprefix("torch.")
    found = _SHORT_DTYPES.get(name) or vars(torch).get(name)
    return found if isinstance(found, torch.dtype) else None


def floating_dtype(text: str) -> torch.dtype:
    dtype = _dtype(text)
    if dtype is None or not dtype.is_floating_point:
        raise argparse.ArgumentTypeError(f"got {text!r}, expected a floating dtype: f16, bf16, f32 or f64")
    return dtype


def _device_option(text: str) -> torch.device:
    device = parsed_device(text.lower())
    if device is None:
        raise argparse.ArgumentTypeError(f"got {text!r}, expected a torch device such as cpu, cuda or cuda:1")
    return device


@dataclass(frozen=True)
class _Typed:
    """A tensor before its dtype and device are filled in. `options` are keywords of its spec."""

    parameter: Parameter
    shape: tuple[int, ...]
    options: dict[str, Any] = field(default_factory=dict)


def types_a_tensor(op: Op, words: Sequence[str]) -> bool:
    """Whether the words give a shape, and so stand for a whole call and not only its plain options."""
    plain = {each.name for each in op.parameters if not each.holds_tensors}
    return any(not (named := _NAMED.fullmatch(word)) or named[1] not in plain for word in words)


def parse_call(
    op: Op, words: Sequence[str], dtype: torch.dtype | None = None, device: torch.device | None = None
) -> Arguments:
    """The arguments that were typed, by name, with tensors as specs. The op's contract has yet to check them."""
    texts = _bound(op, words)
    try:
        values = {each.name: _value(each, texts[each.name]) for each in op.parameters if each.name in texts}
    except ArgumentError as error:
        raise ArgumentError(f"{op.name}: {error}") from None
    given = [item.options for _, item in items(values) if isinstance(item, _Typed)]
    dtypes = [each["dtype"] for each in given if "dtype" in each and each["dtype"].is_floating_point]
    devices = [each["device"] for each in given if "device" in each]
    floating = dtype or next(iter(dtypes), torch.float32)
    place = device or next(iter(devices), torch.device("cpu"))
    return map_items(values, lambda _, value: _spec(op, value, floating, place))


def _bound(op: Op, words: Sequence[str]) -> dict[str, str]:
    positional, named = [], {}
    for word in words:
        match = _NAMED.fullmatch(word)
        if match is None:
            positional.append(word)
        elif match[1] in named:
            raise ArgumentError(f"{op.name}: argument '{match[1]}' was given twice")
        elif match[1] in ("backend", "assume", "device", "dtype") and all(match[1] != p.name for p in op.parameters):
            raise ArgumentError(f"{op.name}: got {word!r}, expected the option --{match[1]} {match[2]}")
        else:
            named[match[1]] = match[2]
    op.bind(tuple(positional), named)  # for its errors
    return dict(zip((each.name for each in op.parameters), positional, strict=False)) | named


def _value(parameter: Parameter, text: str) -> Any:
    if text.lower() == "none" and (parameter.nullable or parameter.kind != "str"):
        return None
    if parameter.many:
        parts = text.split("+") if parameter.holds_tensors else text.strip("[]()").split(",")
        return [_item(parameter, part.strip()) for part in parts if part.strip()]
    return _item(parameter, text)


def _item(parameter: Parameter, text: str) -> Any:
    if parameter.holds_tensors:
        return _tensor(parameter, text)
    readers: dict[str, tuple[Any, str]] = {
        "float": (float, "a number"),
        "int": (int, "an integer"),
        "bool": (lambda word: _BOOLEANS.get(word.lower()), "true or false"),
        "dtype": (_dtype, "a dtype such as bf16"),
        "str": (str, "a string"),
    }
    read, expected = readers[parameter.kind]
    try:
        value = read(text)
    except ValueError:
        value = None
    if value is None:
        raise bad_argument(parameter.name, repr(text), expected)
    return value


def _sizes(parameter: Parameter, text: str, expected: str) -> tuple[int, ...]:
    if text.lower() in ("scalar", "()", "[]"):
        return ()
    sizes = [size.strip() for size in re.split("[xX,]", text.strip("[]()").removesuffix(","))]
    if not all(re.fullmatch("[0-9]{1,18}", size) for size in sizes):
        raise bad_argument(parameter.name, repr(text), expected)
    return tuple(map(int, sizes))


def _tensor(parameter: Parameter, text: str) -> _Typed:
    # A colon before a digit belongs to a device, as in cuda:1.
    first, *words = re.split(r":(?![0-9])", text)
    if parameter.or_quantized and any(word.lower() in _BITS or word.lower().startswith("group") for word in words):
        parameter = parameter._replace(kind="quantized")
    typed = _Typed(parameter, _sizes(parameter, first, "a shape such as 512x4096 or 512x4096:bf16"))
    for word in words:
        name, value = _option(typed, word)
        if name in typed.options:
            raise bad_argument(parameter.name, repr(text), f"its {name} only once")
        typed.options[name] = value
    return typed


def _option(typed: _Typed, word: str) -> tuple[str, Any]:
    parameter, shape = typed.parameter, typed.shape
    key, _, value = word.lower().partition("=")
    if device := parsed_device(word.lower()):
        return "device", device
    if word.lower() == "frozen":
        return "frozen", True
    if parameter.kind == "quantized":
        if word.lower() in _BITS:
            return "bits", _BITS[key]
        if key in ("group", "group_size") and re.fullmatch("[0-9]{1,9}", value):
            return "group_size", int(value)
        raise bad_argument(parameter.name, f"the option {word!r}", "int8, int4, group=N, frozen or a device")
    if dtype := _dtype(word):
        return "dtype", dtype
    if word.lower() in ("grad", "requires_grad"):
        return "requires_grad", True
    if word.lower() == "pinned":
        return "pinned", True
    if word.lower() == "t":
        if len(shape) < 2:
            raise bad_argument(parameter.name, f"shape {list(shape)} with :T", "two dimensions or more to swap")
        *outer, columns, rows = contiguous_strides((*shape[:-2], shape[-1], shape[-2]))
        return "strides", (*outer, rows, columns)
    if key in ("strides", "stride"):
        return "strides", _sizes(parameter, value, "strides such as strides=1x512")
    if key in ("align", "alignment") and re.fullmatch("[0-9]{1,9}", value):
        return "alignment", int(value)
    hint = did_you_mean(word, [*_SHORT_DTYPES, *map(dtype_name, _SHORT_DTYPES.values()), *_TENSOR_OPTIONS, "cuda"])
    expected = f"a dtype, a device, T, strides=AxB, align=N, grad, pinned or frozen.{hint}"
    raise bad_argument(parameter.name, f"the option {word!r}", expected)


def _spec(op: Op, value: Any, floating: torch.dtype, device: torch.device) -> Any:
    if not isinstance(value, _Typed):
        return value
    parameter = value.parameter
    options: dict[str, Any] = {"device": "cpu" if "pinned" in value.options else device} | value.options
    try:
        if parameter.kind == "quantized":
            return QuantizedSpec(value.shape, **options)  # type: ignore[arg-type]
        # A contract lists first what an argument usually is: int64 for targets, bool for a mask.
        usual = next(iter(parameter.allowed), floating)
        options.setdefault("dtype", floating if usual.is_floating_point else usual)
        spec = TensorSpec(value.shape, **options)
        if spec.requires_grad and not (spec.dtype.is_floating_point or spec.dtype.is_complex):
            raise ArgumentError(f"got grad on {dtype_name(spec.dtype)}, expected it only on a floating tensor")
        if spec.frozen and (spec.requires_grad or spec.pinned or not spec.is_contiguous() or spec.alignment < 64):
            raise ArgumentError(
                "got frozen with a layout, grad or pinned, expected it alone: freezing makes a plain copy"
            )
        if spec.alignment < spec.dtype.itemsize:
            raise ArgumentError(f"got align={options['alignment']}, expected a multiple of {spec.dtype.itemsize}")
    except ArgumentError as error:
        cause = re.sub(r"^\w+Spec: argument ", "its ", str(error))
        raise ArgumentError(f"{op.name}: argument '{parameter.name}': {cause}") from None
    return spec
