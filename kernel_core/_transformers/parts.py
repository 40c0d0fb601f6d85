"""The parts of a model, as Transformers and PEFT declare them."""

from collections.abc import Iterator

from torch import nn

from .recognition import holds_pretrained, is_pretrained


def vocabulary_layers(model: nn.Module) -> set[nn.Module]:
    """The token embeddings and language-model heads that Transformers' models declare, and what those wrap."""
    getters = ("get_input_embeddings", "get_output_embeddings")
    return {layer for module in model.modules() for getter in getters for layer in declared_layers(module, getter)}


def declared_layers(module: nn.Module, getter: str) -> list[nn.Module]:
    try:
        layer = getattr(module, getter)() if hasattr(type(module), getter) else None
    except (NotImplementedError, AttributeError):
        return []
    return list(layer.modules()) if isinstance(layer, nn.Module) else []


def adapters(model: nn.Module) -> Iterator[nn.Module]:
    """PEFT wraps a layer, and names the children that it has added."""
    for module in model.modules():
        for name in getattr(type(module), "adapter_layer_names", ()):
            if isinstance(part := getattr(module, name, None), nn.Module):
                yield from part.modules()


def task_heads(model: nn.Module) -> set[nn.Module]:
    """What lies outside the bodies of the Transformers models inside, their vocabulary layers aside.

    That includes the layers of another library's wrapper, which also saves those in a way of its own.
    """
    if not holds_pretrained(model):
        return set()

    def walk(module: nn.Module, in_body: bool) -> Iterator[nn.Module]:
        body = module.base_model if is_pretrained(module) else None
        # T5ForQuestionAnswering and its kin are their own base models, with the head as a child.
        has_own_head = body is module and "For" in type(module).__name__
        for child in module.children():
            inside = in_body if body is None else child is body or body is module
            yield from walk(child, inside and not (has_own_head and isinstance(child, nn.Linear)))
        if not in_body and body is None:
            yield module

    vocabulary = vocabulary_layers(model)
    # BERT's language-model head is a module around its output layer.
    around = [
        each for each in model.modules() if not is_pretrained(each) and not vocabulary.isdisjoint(each.children())
    ]
    return set(walk(model, False)) - vocabulary - {layer for each in around for layer in each.modules()}
