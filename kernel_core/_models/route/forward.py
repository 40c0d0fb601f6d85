"""The forward of a decoder that takes the fast route, and the calls for which it steps aside."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast

from ... import ops
from ..._layers.replacement import Mismatch, Replacement, is_patched
from ..._torch import any_autocast, interception, module_tables
from ...stored import stored
from .cache import Store, release, store_for
from .layers import Arguments, Code, Parts, Watch, arguments_of, constants_of, inventory, settings_of
from .repeats import Repeats

INPUTS = ("input_ids", "attention_mask", "position_ids", "cache", "inputs_embeds", "use_cache")
_RECORDED = ("output_attentions", "output_hidden_states")
_KNOWN = frozenset((*INPUTS, *_RECORDED, "return_dict"))
_Way = Callable[..., Tensor]


@stored
@dataclass(frozen=True)
class Names:
    """The decoder's children. The embedding and the last norm are called as modules, so they may be anything."""

    embedding: str
    layers: str
    norm: str
    rotary: str


@dataclass(frozen=True)
class Binding:
    """The layers' arguments, or the reason that there are none, for as long as the watch sees no change."""

    watch: Watch
    reason: str | None
    layers: Sequence[Arguments] = ()
    windows: list[int | None] = field(default_factory=list)


@stored
class Route(Replacement):
    kind = "fast route"
    _binding: Binding | None = None

    def __init__(self, module: nn.Module, names: Names, parts: list[Parts], heads: int, dim: int) -> None:
        super().__init__(module)
        self.names, self.parts, self.heads, self.dim = names, parts, heads, dim
        self.settings, self.verified = settings_of(module), inventory(self._bypassed())
        self.constants = constants_of(parts)
        self._note_code()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._note_code()

    def _note_code(self) -> None:
        self._code = Code([self.module, *(module for module, _ in self.verified)])

    def current(self) -> bool:
        return super().current() and self._code.unchanged()

    def _bypassed(self) -> list[nn.Module]:
        return [getattr(self.module, self.names.layers), getattr(self.module, self.names.rotary)]

    def describe(self) -> str:
        reason = self.obstacle()
        return "attention_block, mlp_block" + (f"; it steps aside while {reason}" if reason else "")

    def obstacle(self, *, hooks: bool = True) -> str | None:
        """What in the model's present state keeps every call off the route."""
        if not self.current():
            return "the layers' code differs from what kernelize saw"
        binding = self._binding
        if binding is None or not binding.watch.unchanged():
            binding = self._binding = self._bind()
        if binding.reason:
            return binding.reason
        grown = len(module_tables(getattr(self.module, self.names.layers))[2]) != len(self.parts)
        if grown or settings_of(self.module) != self.settings:
            return "the config or the layers differ from what kernelize saw"
        return "a layer has hooks" if hooks and binding.watch.hooked() else None

    def _bind(self) -> Binding:
        watch = Watch()
        watch.entries(module_tables(self.module)[2], self.names.layers, self.names.rotary)
        for root in self._bypassed():
            for module in root.modules():
                watch.module(module)
        if inventory(self._bypassed()) != self.verified or is_patched(self._bypassed()[1]):
            return Binding(watch, "the layers differ from those that kernelize saw")
        for module, name, value in self.constants:
            watch.entries(vars(module), name)
            if vars(module).get(name) != value:
                return Binding(watch, f"a layer's {name} differs from what kernelize saw")
        window = vars(self.module.config).get("sliding_window")
        watch.entries(vars(self.module.config), "sliding_window")
        try:
            layers = [arguments_of(parts, window, watch) for parts in self.parts]
        except Mismatch as mismatch:
            return Binding(watch, str(mismatch))
        return Binding(watch, None, layers, [window if parts.sliding else None for parts in self.parts])

    def available(self) -> bool:
        """Whether a call that asks for nothing special can take the route now."""
        if torch.compiler.is_dynamo_compiling() or torch.is_grad_enabled() or any_autocast() or interception():
            return False
        return self.obstacle() is None

    def store(self, cache: object) -> Store | None:
        assert self._binding is not None
        return store_for(cache, self._binding.windows)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self.own(*args, **kwargs)
        named = dict(zip(INPUTS, args, strict=False), **kwargs)
        if len(named) == len(args) + len(kwargs) and named.keys() <= _KNOWN and self.available():
            result = self.attempt(**named)
            if result is not None:
                return result
        release(named.get("cache"))
        return self.own(*args, **kwargs)

    def attempt(
        self,
        input_ids: Any = None,
        attention_mask: Any = None,
        position_ids: Any = None,
        cache: Any = None,
        inputs_embeds: Any = None,
        use_cache: bool | None = None,
        **options: Any,
    ) -> Any:
        """None for a call that the decoder's own code must serve."""
        decoder = self.module
        config: Any = decoder.config
        if any(
            options.get(name, getattr(config, name, False)) not in (None, False) or type(options.get(name)) is int
            for name in _RECORDED
        ):
            return None
        given, rank = (input_ids, 2) if inputs_embeds is None else (inputs_embeds, 3)
        if (input_ids is None) == (inputs_embeds is None) or not _plain(given, rank) or not given.numel():
            return None
        batch, seq = given.shape[:2]
        use_cache = getattr(config, "use_cache", None) if use_cache is None else use_cache
        if use_cache and cache is None:
            cache = DynamicCache(config=config)
        store = self.store(cache) if use_cache else None
        if cache is not None and store is None:
            return None
        past = cache.get_seq_length() if store else 0

        if position_ids is None:
            position_ids = torch.arange(past, past + seq, device=given.device).unsqueeze(0)
        elif not _plain(position_ids, 2) or position_ids.shape not in ((1, seq), (batch, seq)):
            return None
        elif cache is None and attention_mask is None and not bool((position_ids.diff() == 1).all()):
            return None  # sequences packed into one row
        if attention_mask is not None and (
            not _plain(attention_mask, 2) or attention_mask.shape != (batch, past + seq)
        ):
            return None

        x = getattr(decoder, self.names.embedding)(input_ids) if inputs_embeds is None else inputs_embeds
        hidden = self.advance(x, self.tables(x, position_ids), padding_of(attention_mask, x), store, position_ids)
        if hidden is None:
            release(cache)
            inputs = dict(attention_mask=attention_mask, position_ids=position_ids, cache=cache, use_cache=use_cache)
            return self.own(inputs_embeds=x, **inputs, **options)
        output = BaseModelOutputWithPast(last_hidden_state=hidden, cache=cache)
        return output.to_tuple() if options.get("return_dict", config.return_dict) is False else output

    def tables(self, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        """The cosines and sines, each angle once."""
        cos, sin = getattr(self.module, self.names.rotary)(x, position_ids)
        half = cos.shape[-1] // 2
        return cos[..., :half].contiguous(), sin[..., :half].contiguous()

    def advance(
        self,
        x: Tensor,
        tables: Sequence[Tensor],
        padding: Tensor | None,
        store: Store | None,
        position_ids: Tensor | None,
        repeats: Repeats | None = None,
    ) -> Tensor | None:
        """Embeddings to last hidden states, once `available` has said yes. None if the cache does not suit `x`.

        `padding` is [batch, 1, 1, positions], and True for real tokens. Only opaque layers need `position_ids`.
        """
        binding, (cos, sin) = self._binding, tables
        assert binding is not None
        if x.dtype != binding.layers[0].head[0].dtype:
            return None
        slots: Sequence[Tensor] | None
        if store is None:
            slots = x.new_empty((2, x.shape[0], self.heads, x.shape[1], self.dim)).unbind() * len(binding.layers)
        elif (slots := store.reserve(x, self.heads, self.dim)) is None:
            return None
        mask = padding
        call = repeats.call if repeats is not None and repeats.begin() else _dispatch
        for index, (head, tail, mlp, opaque) in enumerate(binding.layers):
            keys, values = slots[2 * index], slots[2 * index + 1]
            if padding is not None:  # a sliding cache has dropped the oldest positions
                mask = padding if keys.shape[2] == padding.shape[3] else padding[..., -keys.shape[2] :]
            if opaque is not None:
                x = _call_layer(opaque, x, cos, sin, keys, values, mask, tail[-2], position_ids)
                continue
            x = call(2 * index, ops.attention_block, (x, *head, cos, sin, keys, values, mask, *tail))
            x = call(2 * index + 1, ops.mlp_block, (x, *mlp))
        if store is not None:
            store.commit(x.shape[1])
        hidden: Tensor = getattr(self.module, self.names.norm)(x)
        return hidden


def _dispatch(place: int, way: _Way, arguments: tuple[Any, ...]) -> Tensor:
    return way(*arguments)


def _plain(value: object, rank: int) -> bool:
    return type(value) is Tensor and not value.is_nested and value.ndim == rank and not value.is_meta


def padding_of(attention_mask: Tensor | None, like: Tensor) -> Tensor | None:
    if attention_mask is None:
        return None
    real = attention_mask.to(like.device, torch.bool)
    return None if real.all() else real[:, None, None]


@dataclass(frozen=True)
class _Slots:
    """As much of a cache as a layer uses."""

    keys: Tensor
    values: Tensor

    def update(self, keys: Tensor, values: Tensor, *args: object, **kwargs: object) -> tuple[Tensor, Tensor]:
        self.keys[:, :, -keys.shape[2] :], self.values[:, :, -keys.shape[2] :] = keys, values
        return self.keys, self.values


def _call_layer(
    layer: nn.Module,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    keys: Tensor,
    values: Tensor,
    padding: Tensor | None,
    window: int | None,
    position_ids: Tensor | None,
) -> Tensor:
    seq, total = x.shape[1], keys.shape[2]
    visible = torch.ones((1, 1, seq, total), dtype=torch.bool, device=x.device).tril(total - seq)
    if window is not None:
        visible = visible.triu(total - seq - window + 1)
    if padding is not None:
        visible = visible & padding
    # Additive, which both the sdpa and the eager function take.
    mask = torch.where(visible, x.new_zeros(()), torch.finfo(x.dtype).min)
    tables = cos.repeat(1, 1, 2), sin.repeat(1, 1, 2)
    out: Tensor = layer(
        x, attention_mask=mask, position_embeddings=tables, position_ids=position_ids, cache=_Slots(keys, values)
    )
    return out
