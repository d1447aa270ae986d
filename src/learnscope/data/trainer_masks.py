"""Token ids and loss masks as TRL's trainers build them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from learnscope.data.chat_template import ChatTemplate
from learnscope.data.render import measure_common_prefix
from learnscope.data.rows import Row
from learnscope.data.values import UnusableRowError
from learnscope.errors import import_extra

MaskedIds = tuple[np.ndarray, np.ndarray]
"""Token ids, and whether each is scored."""


def mask_completions(rows: Sequence[Row], tokenizer: Any, appends_eos: bool) -> list[MaskedIds]:
    """Score what follows the tokens that all of `rows` share with their common prompt."""
    prompt_ids = tokenize_prompt(rows[0], tokenizer)
    sequences = [tokenize_row(row, tokenizer, appends_eos) for row in rows]
    prompt_length = min(measure_common_prefix(prompt_ids, ids) for ids in sequences)
    return [(np.array(ids), np.arange(len(ids)) >= prompt_length) for ids in sequences]


def mask_generations(row: Row, tokenizer: Any) -> MaskedIds:
    """Score the template's `{% generation %}` blocks, as `assistant_only_loss` does."""
    if row.messages is None:
        raise UnusableRowError("it is not a chat, and --loss-mask generation needs one")
    templates = import_extra("trl.chat_template_utils", "A run with assistant_only_loss", "trl")
    template = templates.get_training_chat_template(tokenizer, require_prefix_preservation=False)
    encoding = _get_template(row, tokenizer).apply(
        row.messages, template, tokenize=True, return_dict=True, return_assistant_tokens_mask=True
    )
    ids, scored = np.array(encoding["input_ids"]), np.array(encoding["assistant_masks"], bool)
    scored[: measure_common_prefix(tokenize_prompt(row, tokenizer, template), ids.tolist())] = False
    return ids, scored


def tokenize_prompt(row: Row, tokenizer: Any, template: str | None = None) -> list[int]:
    if row.messages is None:
        return _tokenize_text(row.prompt, tokenizer) if row.prompt else []
    if not (turns := row.messages[: row.first_scored_turn]):
        return []
    text = _get_template(row, tokenizer).apply(
        turns, template, tokenize=False, add_generation_prompt=True
    )
    return tokenizer(text, add_special_tokens=False, verbose=False).input_ids


def tokenize_row(row: Row, tokenizer: Any, appends_eos: bool) -> list[int]:
    if row.messages is not None:
        text = _get_template(row, tokenizer).render(row.messages)
        return tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    text, eos = row.format_text(), tokenizer.eos_token if appends_eos else None
    return _tokenize_text(text.removesuffix(eos) + eos if eos else text, tokenizer)


def _tokenize_text(text: str, tokenizer: Any) -> list[int]:
    has_bos = bool(tokenizer.bos_token and text.startswith(tokenizer.bos_token))
    return tokenizer(text, add_special_tokens=not has_bos, verbose=False).input_ids


def _get_template(row: Row, tokenizer: Any) -> ChatTemplate:
    if not tokenizer.chat_template:
        raise UnusableRowError("it is a chat, and the tokenizer has no chat template")
    return ChatTemplate(tokenizer, row.template_arguments)
