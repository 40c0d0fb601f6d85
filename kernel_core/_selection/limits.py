"""A kernel's declared limits, held against hardware and against a call.

Reasons name no sizes, so that calls that fall back for one cause share one warning.
"""

from collections.abc import Collection, Mapping

import torch

from .._ops.arguments import items
from .._plugins.call import Call, shown
from .._plugins.records import Kernel
from .._plugins.registration import Registered
from .._specs import Device, TensorSpec, dtype_name


def hardware_limit(kernel: Kernel, device: Device) -> str | None:
    missing = [feature for feature in kernel.features if feature not in device.features]
    if missing:
        return f"needs {', '.join(missing)}, which this {device.arch or device.type} device lacks"
    if kernel.capability is None:
        return None
    lowest, highest = kernel.capability
    has = device.capability
    if has is None:
        return "needs a capability that no backend reports for this device"
    if lowest and has < lowest:
        return "needs capability {}.{} or higher, and the device has {}.{}".format(*lowest, *has)
    if highest and has > highest:
        return "needs capability {}.{} or lower, and the device has {}.{}".format(*highest, *has)
    return None


def input_limit(registered: Registered, call: Call, *, layout: bool = True) -> str | None:
    """Without `layout`, strides and alignment are passed over."""
    kernel = registered.kernel
    if call.needs_grad and not (kernel.differentiable or kernel.gradient):
        return "is not differentiable, and a gradient is needed"
    for parameter in registered.leaves_out(needs_grad=call.needs_grad):
        if call.arguments[parameter.name] != parameter.default:
            return f"does not take '{parameter.name}', so it must be {shown(parameter.default)}"
    for name in kernel.prepare or ():
        if call.arguments[name] is not None and not call.arguments[name].frozen:
            return f"packs '{name}', which is not frozen: see kernel_core.freeze"
    dtypes, contiguous, alignment = kernel.dtypes, layout and kernel.contiguous, layout and kernel.alignment
    allowed: Collection[torch.dtype] | None
    for name, spec in items(call.arguments) if dtypes is not None or contiguous or alignment else ():
        if type(spec) is not TensorSpec:
            continue
        if isinstance(dtypes, tuple):
            allowed = dtypes if spec.dtype.is_floating_point else None
        else:
            allowed = dtypes.get(name) if isinstance(dtypes, Mapping) else None
        if allowed is not None and spec.dtype not in allowed:
            return f"{name} has dtype {dtype_name(spec.dtype)}, and it takes {', '.join(map(dtype_name, allowed))}"
        if contiguous == "last":
            if spec.shape and spec.shape[-1] > 1 and spec.strides[-1] != 1 and 0 not in spec.shape:
                return f"the last dimension of {name} is not contiguous"
        elif contiguous and not spec.is_contiguous():
            return f"{name} is not contiguous"
        if alignment and spec.alignment < alignment:
            return f"{name} lacks {alignment}-byte alignment"
    return None
