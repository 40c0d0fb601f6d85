"""The function that the dispatcher calls: it finds the plan for its arguments' layouts, and runs that."""

from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor, is_grad_enabled

import kernel_core as kc

from ._plan import Plan, whole_words

_MOST_PLANS = 1024
_PLAIN = frozenset({type(None), bool, int, float, str, frozenset})

Plans = dict[Hashable, Plan]
# Of a call's arguments: its plan, and whether that may be kept.
Planner = Callable[[tuple[Any, ...], dict[str, Any]], tuple[Plan, bool]]


def by_signature(planner: Planner, plans: Plans) -> Callable[..., Any]:
    """A plan's tensors come in the order of the arguments, as `buffers_for` lists them. All are on one device."""

    def call(*args: Any, **kwargs: Any) -> Any:
        key: list[Any] = [*kwargs, is_grad_enabled()]
        tensors: list[Tensor] = []
        addresses = []
        for each in (*args, *kwargs.values()) if kwargs else args:
            if type(each) in _PLAIN:
                key.append(each)
            elif type(each) is kc.QuantizedWeight:
                codes, scales = each.codes, each.scales
                if (address := codes.data_ptr()) & 3:
                    address = (codes := whole_words(codes)).data_ptr()
                tensors += (codes, scales)
                addresses += (address, other := scales.data_ptr())
                key += (each.shape, each.bits, each.group_size, address & 15, other & 15)
            else:
                tensors.append(each)
                addresses.append(address := each.data_ptr())
                key += (each.shape, each.stride(), each.dtype, address & 15, each.requires_grad)
        key.append(tensors[0].get_device())
        plan = plans.get(signature := tuple(key))
        if plan is None:
            plan, lasts = planner(args, kwargs)
            if len(plans) >= _MOST_PLANS:  # a growing cache brings a new signature with each token
                plans.clear()
            if lasts:
                plans[signature] = plan
        return plan(tensors, addresses)

    return call
