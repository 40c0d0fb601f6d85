"""What a call of one of torch's functions adds to a program, and the metadata of its result.

Rules give the shapes of the usual functions, so that sizes stay symbolic. Any other function is tried on meta tensors.
Dtypes always come from torch.
"""

from collections.abc import Callable
from typing import Any

import torch

from .._torch import FUNCTIONS, METHODS, any_autocast
from .graph import Graph, Node, Refusal, leaves, mapped, nodes_in, roots
from .order import is_row_major
from .shapes import broadcast, shape_by_rule
from .sizes import Size, as_size, hint
from .views import VIEWS, dimension, indexed, is_basic

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_SYNONYMS = dict(
    radd="add", rmul="mul", truediv="div", true_divide="div", divide="div", multiply="mul", subtract="sub",
    negative="neg", concat="cat", concatenate="cat", clip="clamp", swapaxes="transpose", bmm="matmul", mm="matmul",
    iadd="add_", isub="sub_", imul="mul_", itruediv="div_", idiv="div_", iand="and_", ior="or_", ixor="xor_",
    ifloordiv="floordiv_", imod="mod_", ilshift="lshift_", irshift="rshift_", setitem="setitem_",
)  # fmt: skip
_ELEMENTWISE = frozenset(
    """abs add and clamp clamp_max clamp_min clone cos div elu eq erf exp expm1 floor floor_divide ge gelu gt invert le
    leaky_relu log log1p logical_and logical_not logical_or lt masked_fill maximum minimum mish mul ne neg or pow
    reciprocal relu rsqrt rsub sigmoid sign silu sin softplus sqrt square sub tanh tril triu where""".split()  # noqa: SIM905
)
_CONTIGUOUS = ("masked_fill", "tril", "triu")  # of those, whatever the order of their input
BY_ELEMENTS = _ELEMENTWISE - {"tril", "triu"}  # whose result at a place does not depend on which place it is
_READS_VALUES = frozenset({
    "allclose", "argwhere", "bincount", "equal", "is_nonzero", "item", "masked_select", "nonzero", "numpy", "tolist",
    "_unique2", "unique_consecutive", "__bool__", "__complex__", "__float__", "__index__", "__int__",
})  # fmt: skip
_DTYPES = dict(
    float=torch.float32, double=torch.float64, half=torch.float16, bfloat16=torch.bfloat16, long=torch.int64,
    int=torch.int32, bool=torch.bool,
)  # fmt: skip
_WRITES = ("setitem", "copy", "fill", "zero", "index_copy", "index_add", "scatter", "scatter_add", "index_put")
CASTS = frozenset({"to", "type", "type_as", *_DTYPES})
READS_VALUES = "reads a tensor's values"


def name_of(fn: Any) -> str:
    name: str = fn.__name__
    if name in _READS_VALUES:
        raise Refusal(READS_VALUES)
    name = name[2:-2] if name.startswith("__") else name
    return _SYNONYMS.get(name, name)


def _reduction(input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> tuple[Args, Kwargs]:
    return (input, dim, keepdim), {} if dtype is None else {"dtype": dtype}


def _variance(
    input: Any, dim: Any, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
) -> tuple[Args, Kwargs]:
    return (input, dim), dict(correction=int(unbiased) if correction is None else correction, keepdim=keepdim)


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    *,
    scale: Any = None,
    enable_gqa: Any = False,
) -> tuple[Args, Kwargs]:
    return (query, key, value, attn_mask, dropout_p, is_causal), dict(scale=scale, enable_gqa=enable_gqa)


# For the functions that patterns name: all arguments in one order, with their defaults.
_SIGNATURES: dict[str, Callable[..., tuple[Args, Kwargs]]] = {
    "mean": _reduction,
    "sum": _reduction,
    "var": _variance,
    "softmax": lambda input, dim, dtype=None: ((input, dim, dtype), {}),
    "topk": lambda input, k, dim=-1, largest=True, sorted=True: ((input, k, dim, largest, sorted), {}),
    "zeros_like": lambda input: ((input,), {}),
    "gather": lambda input, dim, index: ((input, dim, index), {}),
    "cat": lambda tensors, dim=0, *, axis=None: ((list(tensors), dim if axis is None else axis), {}),
    "stack": lambda tensors, dim=0: ((list(tensors), dim), {}),
    "gelu": lambda input, *, approximate="none": ((input,), dict(approximate=approximate)),
    "linear": lambda input, weight, bias=None: ((input, weight, bias), {}),
    "addmm": lambda input, mat1, mat2: ((input, mat1, mat2), {}),
    "matmul": lambda input, other: ((input, other), {}),
    "layer_norm": lambda input, shape, weight=None, bias=None, eps=1e-5, cudnn_enable=True: (
        (input, shape, weight, bias, eps),
        {},
    ),
    "rms_norm": lambda input, shape, weight=None, eps=None: ((input, shape, weight, eps), {}),
    "repeat_interleave": lambda input, repeats, dim: ((input, repeats, dim), {}),
    "scaled_dot_product_attention": _attention,
}


def normalised(name: str, fn: Any, args: Args, kwargs: Kwargs) -> tuple[Any, Args, Kwargs] | None:
    """None for a spelling that has no entry."""
    try:
        return getattr(FUNCTIONS, name, fn), *_SIGNATURES[name](*args, **kwargs)
    except (KeyError, TypeError):
        return None


def call(graph: Graph, fn: Any, args: Args, kwargs: Kwargs, name: str | None = None) -> Any:
    """The result, with nodes for its tensors. One that is the first argument stands for that very tensor."""
    name = name or name_of(fn)
    args, kwargs = mapped((args, kwargs), as_size)
    if kwargs.get("out") is not None:
        raise Refusal(f"calls {name} with out=")
    first = args[0] if args and type(args[0]) is Node else None
    if first and name in VIEWS:
        return VIEWS[name](graph, *args, **kwargs)
    if first and name == "getitem" and is_basic(args[1]):
        return indexed(graph, *args)
    if first and name in CASTS:
        return _converted(graph, name, fn, args, kwargs)
    if first and name.endswith("_"):
        return _written(graph, name, fn, args, kwargs)
    if first and name == "dropout":
        idle = len(args) == 3 and not (args[1] and args[2])
        return first if idle else _drawn(graph, graph.add("kept", name, fn, args, kwargs, first.shape, first.dtype))
    if first and name == "detach":
        return _detached(graph, fn, first)
    operands, normal = nodes_in((args, kwargs)), normalised(name, fn, args, kwargs)
    if operands and name in _ELEMENTWISE and (name != "where" or len(args) == 3) and "memory_format" not in kwargs:
        fn, args, kwargs = normal or (fn, args, kwargs)
        shape = broadcast(*(each.shape for each in operands))
        return graph.add("pure", name, fn, args, kwargs, shape, _dtype(fn, args, kwargs))
    if normal and name in _RULES and (node := _RULES[name](graph, name, *normal)):
        return node
    return _unknown(graph, name, fn, args, kwargs)


def _drawn(graph: Graph, node: Node) -> Node:
    """Notes whether it draws from a generator."""
    overloads = getattr(torch.ops.aten, node.name, ())
    if any(torch.Tag.nondeterministic_seeded in getattr(overloads, each).tags for each in overloads):
        graph.effects.add(node)
        graph.has_drawn = True
    return node


def _dtype(fn: Any, args: Args, kwargs: Kwargs) -> torch.dtype:
    """From a call on tensors of one element. Only autocast looks at their device."""

    def tiny(value: Any) -> Any:
        if type(value) is not Node:
            return hint(value)
        return FUNCTIONS.ones((1,) * value.ndim, dtype=value.dtype, device=value.device if any_autocast() else "cpu")

    dtype: torch.dtype = fn(*mapped(args, tiny), **mapped(kwargs, tiny)).dtype
    return dtype


def cast(graph: Graph, source: Node, dtype: torch.dtype, device: torch.device | None = None) -> Node:
    if device is not None and device != source.device:
        return graph.add("pure", "move", METHODS.to, (source, device, dtype), {}, source.shape, dtype, device)
    if dtype == source.dtype:
        return source
    return graph.add("pure", "to", METHODS.to, (source, dtype), {}, source.shape, dtype)


def _converted(graph: Graph, name: str, fn: Any, args: Args, kwargs: Kwargs) -> Node:
    source, dtype, device = args[0], _DTYPES.get(name, args[0].dtype), None
    given = [*args[1:], *(each for key, each in kwargs.items() if key != "non_blocking")]
    if fn is METHODS.to and kwargs.keys() & {"memory_format", "copy"}:
        return _unknown(graph, name, fn, args, kwargs)  # type: ignore[no-any-return]
    if name == "type" and [type(each) for each in given] != [torch.dtype]:
        raise Refusal("asks for a tensor's type by name")
    for each in given:
        if type(each) is Node:
            dtype, device = each.dtype, each.device
        elif type(each) is torch.dtype:
            dtype = each
        elif type(each) in (torch.device, str):
            device = _device(each)
        elif each is not None:
            raise Refusal(f"calls {name} with an unusual option")
    return cast(graph, source, dtype, device)


def _device(given: Any) -> torch.device:
    device = torch.device(given)
    if device.index is None and device.type not in ("cpu", "meta"):
        raise Refusal("names a device without its index")
    return device


def _detached(graph: Graph, fn: Any, source: Node) -> Node:
    source.is_shared = True
    if not source.requires_grad and all(each.kind != "input" for each in roots(source)):
        return source
    node = graph.add("kept", "detach", fn, (source,), {}, source.shape, source.dtype)
    node.requires_grad, node.is_shared = False, True
    return node


class Rebound(tuple[Node]):
    """The result of a write to a tensor that nothing else shows: the node that its first argument now stands for."""


def _written(graph: Graph, name: str, fn: Any, args: Args, kwargs: Kwargs) -> Any:
    target, plain = args[0], name[:-1]
    if plain == "setitem" and target.name == "room" and is_basic(args[1]) and type(args[2]) is Node:
        return Rebound([filled(graph, target, indexed(graph, target, args[1]), args[2])])
    is_own = target.kind in ("pure", "op") and not target.is_shared
    keeps_order = plain not in _CONTIGUOUS or is_row_major(graph, target)
    if plain in _ELEMENTWISE and hasattr(FUNCTIONS, plain) and is_own and keeps_order:
        node = call(graph, getattr(FUNCTIONS, plain), args, kwargs)
        if node.dtype == target.dtype and node.shape == target.shape:
            return Rebound([node])
    if plain == "scatter" and is_own and target.name == "zeros_like":  # a router's mask
        return Rebound([graph.add("pure", plain, FUNCTIONS.scatter, args, kwargs, target.shape, target.dtype)])
    if plain not in _ELEMENTWISE and plain not in _WRITES:  # it may change the tensor's metadata
        raise Refusal(f"calls {name}")
    node = graph.add("kept", name, fn, args, kwargs, (), None)
    if node.requires_grad and not target.requires_grad:
        raise Refusal("makes a tensor require a gradient by writing to it")
    graph.write([target])
    target.is_shared = True
    return None if plain == "setitem" else target


def never_raised(name: str, args: Args) -> set[str]:
    """The errors that a call cannot give. Torch has all of its writes for the usual devices and dtypes."""
    is_usual = all(each.device.type in ("cpu", "cuda") and each.dtype in _DTYPES.values() for each in nodes_in(args))
    return {"NotImplementedError"} if is_usual and name[:-1] in _WRITES else set()


def filled(graph: Graph, room: Node, part: Node, value: Node) -> Node:
    """`room`, once `value` has been copied to that part of it."""
    return graph.add("pure", "filled", None, (room, part, value), {}, room.shape, room.dtype)


def _reduced(graph: Graph, name: str, fn: Any, args: Args, kwargs: Kwargs) -> Node | None:
    source, dim = args[:2]
    keepdim = kwargs["keepdim"] if name == "var" else args[2]
    if type(dim) in (tuple, list) and len(dim) == 1:
        (dim,) = dim
    if type(dim) is not int or not source.ndim:
        return None
    dim = dimension(dim, source.ndim)
    shape = (*source.shape[:dim], *[1] * bool(keepdim), *source.shape[dim + 1 :])
    args = (source, dim - source.ndim, *args[2:])
    dtype = source.dtype if name == "var" and not any_autocast() else _dtype(fn, args, kwargs)
    return graph.add("pure", name, fn, args, kwargs, shape, dtype)


def _softmax(graph: Graph, name: str, fn: Any, args: Args, kwargs: Kwargs) -> Node:
    source, dim, dtype = args
    source = source if dtype is None else cast(graph, source, dtype)
    args = (source, dimension(dim, source.ndim) - source.ndim, None)
    return graph.add("pure", name, fn, args, kwargs, source.shape, _dtype(fn, args, kwargs))


def _largest(graph: Graph, name: str, fn: Any, args: Args, kwargs: Kwargs) -> Any:
    """Routers change the results of this and the next two in place. That is no effect, since they are new tensors."""
    source, k, dim = args[:3]
    if not source.ndim or type(k) not in (int, Size):
        return None
    dim = dimension(dim, source.ndim)
    shape = (*source.shape[:dim], k, *source.shape[dim + 1 :])
    both = graph.add("pure", name, fn, args, kwargs, (), None)
    items: Any = [graph.item(both, index, shape, dtype) for index, dtype in enumerate((source.dtype, torch.int64))]
    return torch.return_types.topk(items)


def _zeros(graph: Graph, name: str, fn: Any, args: Args, kwargs: Kwargs) -> Node:
    node = graph.add("pure", name, fn, args, kwargs, args[0].shape, args[0].dtype)
    node.requires_grad = False
    return node


def _gathered(graph: Graph, name: str, fn: Any, args: Args, kwargs: Kwargs) -> Node:
    return graph.add("pure", name, fn, args, kwargs, args[2].shape, args[0].dtype)


def _joined(graph: Graph, name: str, fn: Any, args: Args, kwargs: Kwargs) -> Node:
    dtype = _dtype(fn, ([Node("input", "", dtype=each.dtype, device=each.device, shape=(1,)) for each in args[0]],), {})
    # Torch lets an empty vector join anything.
    parts = [each for each in args[0] if name == "stack" or each.ndim != 1 or each.shape[0] != 0] or args[0]
    rank = parts[0].ndim + (name == "stack")
    dim = dimension(args[1], rank)
    rest = [each.shape[:dim] + each.shape[dim + (name == "cat") :] for each in parts]
    if any(each != rest[0] for each in rest):
        raise RuntimeError("the sizes of joined tensors do not match")
    length = len(parts) if name == "stack" else sum(each.shape[dim] for each in parts)
    parts = parts if all(each.dtype == dtype for each in args[0]) else args[0]
    return graph.add("pure", name, fn, (parts, dim - rank), {}, (*rest[0][:dim], length, *rest[0][dim:]), dtype)


def _product(graph: Graph, name: str, fn: Any, args: Args, kwargs: Kwargs) -> Node | None:
    left, right = args[1:] if name == "addmm" else args[:2]
    if right.ndim < 2 or left.ndim < 1 + (name != "linear") or (name == "linear" and right.ndim != 2):
        return None
    inner, outer = right.shape[::-1] if name == "linear" else right.shape[-2:]
    if left.shape[-1] != inner:
        raise RuntimeError("two shapes cannot be multiplied")
    shape = (*broadcast(left.shape[:-2], right.shape[:-2]), *left.shape[-2:-1], outer)
    return graph.add("pure", name, fn, args, kwargs, shape, _dtype(fn, args, kwargs))


def _norm(graph: Graph, name: str, fn: Any, args: Args, kwargs: Kwargs) -> Node:
    source, shape = args[:2]
    if source.shape[source.ndim - len(shape) :] != tuple(shape):
        raise RuntimeError("a norm's shape is not that of its input")
    dtype = _dtype(fn, (source, (1,) * len(shape)), kwargs)
    return graph.add("pure", f"torch_{name}", fn, args, kwargs, source.shape, dtype)


def _repeated(graph: Graph, name: str, fn: Any, args: Args, kwargs: Kwargs) -> Node | None:
    source, repeats, dim = args
    if type(repeats) is Node or dim is None:
        return None
    dim = dimension(dim, source.ndim)
    shape = (*source.shape[:dim], source.shape[dim] * repeats, *source.shape[dim + 1 :])
    return graph.add("pure", name, fn, (source, repeats, dim - source.ndim), {}, shape, source.dtype)


def _attended(graph: Graph, name: str, fn: Any, args: Args, kwargs: Kwargs) -> Node | None:
    q, k, v, _, dropout, _ = args
    if not q.ndim == k.ndim == v.ndim == 4:
        return None
    heads = q.shape[1] if kwargs["enable_gqa"] else broadcast(q.shape[1:2], k.shape[1:2])[0]
    shape = (*broadcast(q.shape[:1], k.shape[:1]), heads, q.shape[2], v.shape[3])
    node = graph.add("kept" if dropout else "pure", name, fn, args, kwargs, shape, _dtype(fn, (q, k, v), {}))
    return _drawn(graph, node) if dropout else node


_RULES: dict[str, Callable[..., Node | None]] = {
    **dict.fromkeys(("mean", "sum", "var"), _reduced),
    **dict.fromkeys(("cat", "stack"), _joined),
    **dict.fromkeys(("linear", "matmul", "addmm"), _product),
    **dict.fromkeys(("layer_norm", "rms_norm"), _norm),
    "softmax": _softmax,
    "topk": _largest,
    "zeros_like": _zeros,
    "gather": _gathered,
    "repeat_interleave": _repeated,
    "scaled_dot_product_attention": _attended,
}
_MAKERS = frozenset({"tensor", "zeros", "ones", "full", "empty", "arange", "eye"})
# These write to an argument, and their names do not say so.
_WRITERS = frozenset({"batch_norm", "instance_norm", "embedding_bag", "fused_moving_avg_obs_fake_quant"})


def _default_device(_: None) -> torch.device:
    return torch.get_default_device()


def _on_meta(value: Any) -> Any:
    if type(value) is not Node:
        return hint(value)
    made = FUNCTIONS.empty(tuple(map(hint, value.shape)), dtype=value.dtype, device="meta")
    return made.requires_grad_() if value.requires_grad else made


def _unknown(graph: Graph, name: str, fn: Any, args: Args, kwargs: Kwargs) -> Any:
    operands, device = nodes_in((args, kwargs)), kwargs.get("device")
    keeps_statistics = name == "batch_norm" and args[5:6] == (False,)  # its `training`
    if (
        (name in _WRITERS and not keeps_statistics)
        or name.endswith("_")
        or name in ("as_strided", "cpu", "cuda", "xpu", "pin_memory")
    ):
        raise Refusal(f"calls {name}")
    if any_autocast() and operands:
        raise Refusal(f"calls {name} under autocast")
    if name == "getitem" and any(each.dtype in (torch.bool, torch.uint8) for each in operands[1:]):
        raise Refusal(READS_VALUES)
    placed = {"device": "meta"} if device is not None or not operands else {}
    try:
        result = fn(*mapped(args, _on_meta), **mapped(kwargs, _on_meta) | placed)
    except Exception:
        raise Refusal(f"calls {name}, whose result may depend on a tensor's values") from None
    results = list(result) if isinstance(result, (tuple, list)) else [result]
    if not all(type(each) is torch.Tensor and each.is_meta and each.layout == torch.strided for each in results):
        raise Refusal(f"calls {name}, which gives no dense tensor")
    if placed:
        if device is None and graph.fact(_default_device, None) != _default_device(None):
            raise Refusal("changes the default device")
        device = _device(graph.fact(_default_device, None) if device is None else device)
        kwargs = kwargs | {"device": device}
    sizes = [size for each in leaves((args, kwargs)) for size in (each.shape if type(each) is Node else [each])]
    if type(result) in (tuple, list):  # how many there are may depend on the sizes
        sizes = [int(each) for each in sizes if type(each) is Size]
    single = isinstance(result, torch.Tensor)

    def shape_of(made: torch.Tensor) -> Any:
        shape = shape_by_rule(name, args, kwargs, made.shape) if single else None
        return [graph.sizes.decided_by(each, sizes) for each in made.shape] if shape is None else shape

    kind: Any = "pure" if name in _MAKERS else "kept"
    shape, dtype = (shape_of(result), result.dtype) if single else ((), None)
    node = _drawn(graph, graph.add(kind, name, fn, args, kwargs, shape, dtype, device))
    for each in (node, *operands):
        each.is_shared = True
    items = [node] if single else [graph.item(node, n, shape_of(each), each.dtype) for n, each in enumerate(results)]
    for item, each in zip(items, results, strict=True):
        item.requires_grad = each.requires_grad
    return node if single else type(result)(items)
