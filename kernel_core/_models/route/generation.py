"""`generate` with a cheaper loop for greedy search and sampling.

Transformers still reads the options, builds the processors and criteria, and runs the prompt. The loop is handed to it
as `custom_generate`, and only for calls in which everything is known here.
"""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin
from transformers.generation.configuration_utils import GenerationMode
from transformers.generation.logits_process import (
    LogitsProcessorList,
    MinLengthLogitsProcessor,
    MinNewTokensLengthLogitsProcessor,
)
from transformers.generation.stopping_criteria import EosTokenCriteria, MaxLengthCriteria, StoppingCriteriaList
from transformers.generation.utils import GenerateDecoderOnlyOutput

from ..._layers.replacement import Mismatch, Replacement, is_patched
from ..._torch import GLOBAL_HOOK_TABLES, hook_tables
from ...stored import stored
from ..probes import agree
from .forward import Route
from .steps import Stepper

# What the loop stands for, so a model that has its own version of any must keep Transformers' loop.
_METHODS = (
    "_sample", "_prefill", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation",
    "_has_unfinished_sequences",
)  # fmt: skip
_STOCK = {name: getattr(GenerationMixin, name) for name in ("generate", *_METHODS)}
# The options that Transformers' loop reads itself. All others act through processors and criteria.
_OPTIONS = frozenset({
    "compile_config", "do_sample", "is_assistant", "output_attentions", "output_hidden_states", "output_logits",
    "output_scores", "return_dict_in_generate",
})  # fmt: skip
_MODEL_INPUTS = frozenset(
    {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "cache", "use_cache", "logits_to_keep"}
)
# `custom_generate` would override or drop these.
_FOR_OTHER_LOOPS = ("custom_generate", "assistant_model", "assistant_tokenizer", "tokenizer", "synced_gpus")
_NAMED = (
    "inputs", "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "streamer",
    "negative_prompt_ids", "negative_prompt_attention_mask",
)  # fmt: skip


@stored
class Generate(Replacement):
    attribute = "generate"
    kind = "generation loop"

    def __init__(self, module: nn.Module, decoder: str, head: str) -> None:
        super().__init__(module)
        self.decoder, self.head = decoder, head

    def describe(self) -> str:
        return "greedy search and sampling, straight on the fast route"

    def route(self) -> Route | None:
        """The route, if a token can take it with no call of the model or the decoder."""
        decoder = getattr(self.module, self.decoder)
        route = vars(decoder).get("forward")
        if not isinstance(route, Route) or is_patched(self.module):
            return None
        listened_to = any((*hook_tables(self.module), *hook_tables(decoder), *GLOBAL_HOOK_TABLES))
        compiled = any(vars(each).get("_compiled_call_impl") for each in (self.module, decoder))
        return route if not listened_to and not compiled and route.available() else None

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) <= 1 and not torch.compiler.is_dynamo_compiling() and self._knows(kwargs):
            kwargs["custom_generate"] = partial(self._loop, streamer=kwargs.get("streamer"))
        return self.own(*args, **kwargs)

    def _knows(self, kwargs: dict[str, Any]) -> bool:
        model: Any = self.module
        if any(kwargs.get(name) is not None for name in _FOR_OTHER_LOOPS):
            return False
        if any(getattr(type(model), name) is not method for name, method in _STOCK.items()):
            return False
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        if not vars(model).keys().isdisjoint(_METHODS) or (distributed and torch.distributed.get_world_size() > 1):
            return False
        options = {name: value for name, value in kwargs.items() if name not in (*_NAMED, *_FOR_OTHER_LOOPS)}
        config, inputs = model._prepare_generation_config(options.pop("generation_config", None), **options)
        plain = config.get_generation_mode() in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)
        plain = plain and config.use_cache and config.cache_implementation in (None, "dynamic")
        return bool(plain) and not config.is_assistant and inputs.keys() <= _MODEL_INPUTS

    def _loop(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: Any,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        config = generation_config
        route = self.route()
        recording = model.config.output_attentions or model.config.output_hidden_states
        if route is None or recording or config.compile_config or model_kwargs.get("logits_to_keep") != 1:
            return model._sample(
                input_ids, logits_processor, stopping_criteria, config, streamer=streamer, **model_kwargs
            )

        outputs = model._prefill(input_ids, config, model_kwargs)
        logits = outputs.logits
        model_kwargs = model._update_model_kwargs_for_generation(outputs, model_kwargs)
        del outputs
        process, stop = _processing(logits_processor), _stopping(stopping_criteria)
        # Code of the user's runs between tokens, and may add a hook or swap a weight.
        callbacks = [*logits_processor, *stopping_criteria, *([] if streamer is None else [streamer])]
        watchful = any(not _leaves_the_model_alone(each) for each in callbacks)
        # So do hooks on the modules that the route still calls.
        called = [
            getattr(model, self.head),
            *(getattr(route.module, name) for name in (route.names.embedding, route.names.norm)),
        ]
        watchful = watchful or any(any(hook_tables(each)) or is_patched(each) for each in called)
        stepper = Stepper(model, route, self.head, model_kwargs, undisturbed=not watchful)
        pads = any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)
        scores: Any = () if config.return_dict_in_generate and config.output_scores else None
        raw_logits: Any = () if config.return_dict_in_generate and config.output_logits else None
        finished = [False] * len(input_ids)
        while True:
            raw = logits[:, -1].to(input_ids.device, torch.float32, copy=True)
            processed = process(input_ids, raw)
            if scores is not None:
                scores += (processed,)
            if raw_logits is not None:
                raw_logits += (raw,)
            tokens = _choose(processed, config.do_sample)
            if pads and any(finished):
                padding = config._pad_token_tensor.to(tokens.device)
                tokens = torch.where(torch.tensor(finished, device=tokens.device), padding, tokens)
            input_ids, listed = torch.cat((input_ids, tokens[:, None]), dim=-1), tokens.tolist()
            finished = [was or now for was, now in zip(finished, stop(input_ids, listed, scores), strict=True)]
            if streamer is not None:
                streamer.put(tokens.cpu())
            if all(finished):
                break
            logits = stepper.step(input_ids, listed, direct=not watchful or self.route() is route)
        if streamer is not None:
            streamer.end()
        if config.return_dict_in_generate:
            return GenerateDecoderOnlyOutput(input_ids, scores=scores, logits=raw_logits, cache=stepper.cache)  # type: ignore[arg-type]
        return input_ids


def _leaves_the_model_alone(callback: object) -> bool:
    """Transformers' own classes do, unless they hold a function of the user's."""
    own = type(callback).__module__.startswith("transformers.generation.")
    return own and not any(inspect.isroutine(value) for value in vars(callback).values())


def _choose(scores: Tensor, sample: bool) -> Tensor:
    if sample:
        return torch.multinomial(scores.softmax(dim=-1), num_samples=1).squeeze(1)
    if type(scores) is Tensor and scores.is_cpu and scores.dtype == torch.float32 and not scores.requires_grad:
        # NumPy's is vectorised and torch's is not. Both take the first of equals, and NaN before all.
        return torch.from_numpy(scores.numpy().argmax(-1))
    return scores.argmax(dim=-1)


def _processing(processors: LogitsProcessorList) -> Callable[[Tensor, Tensor], Tensor]:
    """The list inspects each processor's signature on every call, and those for a least length scan the vocabulary."""
    steps: list[Callable[..., Any]] = []
    for each in processors:
        if type(each) is MinLengthLogitsProcessor:
            steps.append(_Withhold(each.eos_token_id, each.min_length))
        elif type(each) is MinNewTokensLengthLogitsProcessor:
            steps.append(_Withhold(each.eos_token_id, each.prompt_length_to_skip + each.min_new_tokens))
        else:
            plain = len(inspect.signature(each.__call__).parameters) <= 2
            steps.append(each if plain else LogitsProcessorList([each]))

    def process(input_ids: Tensor, scores: Tensor) -> Tensor:
        for step in steps:
            scores = step(input_ids, scores)
        return scores

    return process


class _Withhold:
    """Rules tokens out until the sequences have some length."""

    def __init__(self, tokens: Tensor, length: int) -> None:
        self.tokens, self.length = tokens.reshape(-1), length
        self.present: Tensor | None = None

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if input_ids.shape[-1] >= self.length:
            return scores.clone()
        if self.present is None:
            self.present = self.tokens[(self.tokens >= 0) & (self.tokens < scores.shape[-1])].to(
                scores.device, torch.long
            )
        return scores.index_fill(-1, self.present, -math.inf)


def _stopping(criteria: StoppingCriteriaList) -> Callable[[Tensor, list[int], Any], list[bool]]:
    """The two usual criteria in plain Python, at a small part of the cost of their tensors."""
    ends = {
        token for each in criteria if type(each) is EosTokenCriteria for token in each.eos_token_id.view(-1).tolist()
    }
    limits = [each for each in criteria if type(each) is MaxLengthCriteria]
    # Up to this length they neither stop nor warn.
    quiet = min(
        (min(each.max_length - 1, each.max_position_embeddings or math.inf) for each in limits), default=math.inf
    )
    others = StoppingCriteriaList(each for each in criteria if type(each) not in (EosTokenCriteria, MaxLengthCriteria))

    def stop(input_ids: Tensor, tokens: list[int], scores: Any) -> list[bool]:
        if input_ids.shape[1] > quiet:
            return [bool(each) for each in criteria(input_ids, scores).tolist()]
        if others:
            return [
                bool(done) or token in ends
                for token, done in zip(tokens, others(input_ids, scores).tolist(), strict=True)
            ]
        return [token in ends for token in tokens]

    return stop


def check_loop(candidate: Generate) -> None:
    """Raises `Mismatch` unless the loop gives what Transformers' gives on this stand-in."""
    model: Any = candidate.module
    fields = vars(GenerationConfig())  # type: ignore[no-untyped-call]
    read = inspect.unwrap(GenerationMixin._sample).__code__.co_names
    if unknown := {name for name in read if name in fields} - _OPTIONS - {"max_length", "use_cache"}:
        raise Mismatch(f"this version of Transformers has options that our loop lacks: {', '.join(sorted(unknown))}")
    model.generation_config = GenerationConfig(  # type: ignore[no-untyped-call]
        max_new_tokens=3, pad_token_id=0, return_dict_in_generate=True, output_logits=True
    )
    if not candidate._knows({}):
        raise Mismatch("it has generation methods of its own")
    inputs = dict(input_ids=torch.tensor([[5, 6, 7], [0, 8, 9]]), attention_mask=torch.tensor([[1, 1, 1], [0, 1, 1]]))
    ours, theirs = candidate.run(**inputs), candidate.own(**inputs)
    if ours.keys() != theirs.keys() or not agree(torch.stack(ours.logits), torch.stack(theirs.logits), 5e-4):
        raise Mismatch("its logits are not the head's output")
