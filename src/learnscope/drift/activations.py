"""Records a model's hidden activations with forward hooks."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from learnscope.gradients.selection import is_attributable
from learnscope.models.adapters import strip_adapter_name
from learnscope.models.base import ModelWrapper
from learnscope.models.text import TextModel

Activations = dict[str, Tensor]
"""`[segments, positions, features]` for each layer, in execution order."""


@contextmanager
def record_activations(model: ModelWrapper, segment_count: int) -> Iterator[Activations]:
    """Record a transformer's block outputs, or another model's layer inputs except the first."""
    activations: Activations = {}
    called_layers: list[str] = []

    def store_values(name: str, values: Tensor) -> None:
        if len(values) == segment_count:  # otherwise the values cannot be split by segment
            values = values.detach().reshape(segment_count, -1, values.shape[-1])
            activations[strip_adapter_name(name)] = values.clone()

    def record_output(name: str, _: nn.Module, __: Any, output: Any) -> None:
        store_values(name, output[0] if isinstance(output, tuple) else output)

    def record_input(name: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
        inputs, is_convolution = (*args, *kwargs.values())[0], hasattr(layer, "stride")
        if called_layers and "lora_" not in name:
            store_values(f"input of {name}", inputs.movedim(1, -1) if is_convolution else inputs)
        called_layers.append(name)

    with ExitStack() as stack:
        if blocks := _find_transformer_blocks(model):
            for name, block in blocks:
                stack.enter_context(block.register_forward_hook(partial(record_output, name)))
        else:
            for name, layer in model.module.named_modules():
                if is_attributable(layer):
                    hook = partial(record_input, name)
                    stack.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        yield activations


def _find_transformer_blocks(model: ModelWrapper) -> list[tuple[str, nn.Module]]:
    if model.kind == "seq2seq":
        stacks = (
            (n, m)
            for n, m in model.module.named_modules()
            if re.search(r"(en|de)coder\.(block|layers)$", n)
        )
        return [
            (f"{name}.{index}", block)
            for name, stack in stacks
            for index, block in stack.named_children()
        ]
    if isinstance(model, TextModel):
        layer_count = getattr(model.config, "num_hidden_layers", None)
        for name, submodule in model.list_active_modules().items():
            if isinstance(submodule, nn.ModuleList) and len(submodule) == layer_count:
                return [(f"{name}.{index}", block) for index, block in enumerate(submodule)]
    return []
