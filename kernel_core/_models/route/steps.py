"""One token's way from its id to its logits, with nothing on it that a whole generation can share."""

from typing import Any

import torch
from torch import Tensor, nn

from ..._layers.arithmetic import row
from ..._layers.packed import codes_of
from ..._torch import hook_tables
from .forward import Route, padding_of
from .repeats import Repeats

_AHEAD = 64  # positions whose rotary tables and mask are made at once
# Their angles depend on the position alone. The others change with the length of the sequence.
_STEADY_ROTATIONS = ("default", "linear", "llama3", "yarn")


class Stepper:
    """Continues a prompt. `inputs` are generate's model inputs, already extended for the first new token.

    `undisturbed` promises that no code of the user's runs between tokens.
    """

    def __init__(self, model: Any, route: Route, head: str, inputs: dict[str, Any], *, undisturbed: bool) -> None:
        self.model, self.route, self.head = model, route, head
        self.cache = inputs["cache"]
        self.mask: Any = inputs.get("attention_mask")
        self.first = inputs["position_ids"][..., -1:]
        self.device, self.taken = model.device, 0
        self.repeats = Repeats() if undisturbed else None
        steady = getattr(getattr(route.module, route.names.rotary), "rope_type", None) in _STEADY_ROTATIONS
        self.ahead = _AHEAD if steady else 1
        self.ready: list[tuple[Tensor, Tensor, Tensor]] = []
        self.padding: Tensor | None = None
        self.suits = self.first.ndim == 2 and (
            self.mask is None or self.mask.shape[1] == self.cache.get_seq_length() + 1
        )

    def step(self, input_ids: Tensor, tokens: list[int], *, direct: bool) -> Tensor:
        """The logits after the last column of `input_ids`, which `tokens` repeats."""
        logits = self._direct(input_ids, tokens) if direct and self.suits else None
        if logits is None:
            self.ready = []
            mask = None if self.mask is None else nn.functional.pad(self.mask, (0, self.taken), value=1)
            inputs = dict(cache=self.cache, attention_mask=mask, position_ids=self.first + self.taken)
            inputs = self.model.prepare_inputs_for_generation(input_ids, next_sequence_length=1, **inputs)
            logits = self.model(**inputs, use_cache=True, logits_to_keep=1, return_dict=True).logits
        self.taken += 1
        return logits

    def _direct(self, input_ids: Tensor, tokens: list[int]) -> Tensor | None:
        route = self.route
        store = route.store(self.cache)
        if store is None:
            return None
        x = _embed(getattr(route.module, route.names.embedding), input_ids, tokens, self.device)
        if not self.ready:
            positions = self.first.to(x.device) + torch.arange(self.taken, self.taken + self.ahead, device=x.device)
            # Position first, so that each token's tables are contiguous.
            columns = (
                each.transpose(0, 1).contiguous().unsqueeze(2) for each in (*route.tables(x, positions), positions)
            )
            self.ready = list(zip(*(each.unbind() for each in columns), strict=True))[::-1]
            if self.mask is not None:
                self.padding = padding_of(nn.functional.pad(self.mask, (0, self.taken + self.ahead), value=1), x)
        cos, sin, position = self.ready.pop()
        padding = None if self.padding is None else self.padding.narrow(3, 0, self.mask.shape[1] + self.taken)
        hidden = route.advance(x, (cos, sin), padding, store, position, self.repeats)
        return None if hidden is None else getattr(self.model, self.head)(hidden)


def _embed(embedding: nn.Module, input_ids: Tensor, tokens: list[int], device: torch.device) -> Tensor:
    weight: Any = getattr(embedding, "weight", None)  # a wrapper, for a soft prompt say, has none
    if len(tokens) == 1 and (codes := codes_of(weight)) and codes.bits == 8 and 0 <= tokens[0] < codes.shape[0]:
        plain = type(embedding) is nn.Embedding and "forward" not in vars(embedding)
        if plain and not any(hook_tables(embedding)):
            return row(codes, tokens[0], weight.dtype).view(1, 1, -1)
    x: Tensor = embedding(input_ids[:, -1:].to(getattr(weight, "device", device)))
    return x
