"""Gives a base model what its trainer changed before the first step, so both read alike."""

import copy
from typing import Any

import torch

from learnscope.models.adapters import clone_merged, clone_with_shared_weights, is_adapter
from learnscope.models.base import ModelWrapper
from learnscope.models.load import load_model
from learnscope.models.text import Classifier, LanguageModel
from learnscope.progress import log


def match_base(base: ModelWrapper, tuned: ModelWrapper) -> ModelWrapper:
    """Return `base` with the scalar head, chat template and template tokens of `tuned`."""
    if isinstance(base, LanguageModel) and is_reward_model(tuned) and base.source_name:
        base = _add_reward_head(base.source_name, tuned)
    template = getattr(tuned.tokenizer, "chat_template", None)
    if not template or base.tokenizer is None or template == base.tokenizer.chat_template:
        return base
    base_tokens, tuned_tokens = base.tokenizer.get_vocab(), tuned.tokenizer.get_vocab()
    module: Any = base.module
    if base_tokens.items() <= tuned_tokens.items() and not is_adapter(module):
        tokenizer, size = tuned.tokenizer, len(tuned.module.get_input_embeddings().weight)  # type: ignore[operator]
        if size > len(module.get_input_embeddings().weight):
            module = clone_with_shared_weights(module)
            with torch.random.fork_rng():
                torch.manual_seed(0)
                module.resize_token_embeddings(size)
            module.requires_grad_()
    else:
        tokenizer = copy.copy(base.tokenizer)
        tokenizer.chat_template = template
    log.info("Both models read chats with the tuned model's template.")
    matched = load_model(module, tokenizer=tokenizer)
    matched.source_name = base.source_name if module is base.module else None
    return matched


def is_reward_model(model: ModelWrapper) -> bool:
    return isinstance(model, Classifier) and len(model.label_space.names) == 1


def _add_reward_head(base_name: str, tuned: Any) -> ModelWrapper:
    """The head that training started from was random and is not saved, so use the tuned one."""
    model: Any = load_model(base_name, labels=tuned.label_space.names, device=str(tuned.device))
    merged = clone_merged(tuned.module)
    for name in model.initialized_parameters:
        model.module.get_parameter(name).data.copy_(merged.get_parameter(name))
    model.config.pad_token_id, model.source_name = tuned.config.pad_token_id, None
    log.info("The base has no reward head, so it is compared under the tuned model's.")
    return model
