"""Determines the model inputs and the target tokens that score each choice.

A choice is always tokenized within the completed sentence, so that spaces and merges across its
boundaries are those of the model's training data.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from learnscope.data.values import UnusableRowError
from learnscope.errors import LearnscopeError
from learnscope.models.text import LanguageModel
from learnscope.probe.items import MASK, Item

TokenIds = tuple[int, ...]
Slot = tuple[TokenIds, TokenIds, int]
"""The encoder's input (empty without an encoder), the input, and a position in the input."""
_Target = tuple[int, Slot, int]
"""A choice index, a slot, and the token to predict at that slot."""
_Sentences = list[tuple[TokenIds, list[int]]]
"""For each choice, the completed sentence's tokens and the positions that overlap the choice."""


@dataclass
class Cloze:
    slots: dict[Slot, int] = field(default_factory=dict)
    """The index of each distinct slot, which several choices and items may use."""
    targets: list[tuple[int, int, int, int]] = field(default_factory=list)
    """Item, choice and slot index, and token. A choice's score sums their log-probabilities."""
    problems: dict[int, str] = field(default_factory=dict)
    """Why an item has no targets, by item index."""


def build_cloze(model: LanguageModel, items: Sequence[Item]) -> Cloze:
    builders = {"masked": _build_masked, "causal": _build_causal, "seq2seq": _build_seq2seq}
    cloze = Cloze()
    for item_index, item in enumerate(items):
        try:
            targets = list(builders[model.kind](model, item))
            _check_targets(targets, len(item.choices), model.row_tokenizer.context_length)
        except UnusableRowError as error:
            cloze.problems[item_index] = str(error)
            continue
        for choice_index, slot, token in targets:
            slot_index = cloze.slots.setdefault(slot, len(cloze.slots))
            cloze.targets.append((item_index, choice_index, slot_index, token))
    return cloze


def _check_targets(targets: list[_Target], choice_count: int, context_length: int) -> None:
    length = max((max(len(source), len(ids)) for _, (source, ids, _), _ in targets), default=0)
    if length > context_length:
        raise UnusableRowError(f"its {length} tokens exceed the context of {context_length}")
    distinct = {tuple(t[1:] for t in targets if t[0] == index) for index in range(choice_count)}
    if len(distinct) < choice_count or () in distinct:
        raise UnusableRowError("the tokenizer cannot tell two of its choices apart, or drops one")


def _tokenize_sentences(
    tokenizer: Any, prefix: str, suffix: str, item: Item, add_special_tokens: bool = True
) -> _Sentences:
    texts = [prefix + choice + suffix for choice in item.choices]
    encoded = tokenizer(
        texts, return_offsets_mapping=True, add_special_tokens=add_special_tokens, verbose=False
    )
    sentences = []
    for index, choice in enumerate(item.choices):
        start, stop = len(prefix.rstrip(" ")), len(prefix) + len(choice)  # with its leading space
        offsets = encoded["offset_mapping"][index]
        positions = [i for i, (left, right) in enumerate(offsets) if left < stop and right > start]
        sentences.append((tuple(encoded["input_ids"][index]), positions))
    return sentences


def _build_masked(model: LanguageModel, item: Item) -> Iterator[_Target]:
    """Apply the chain rule: predict each token with itself and the choice's later tokens masked."""
    mask_id = model.tokenizer.mask_token_id
    sentences = _tokenize_sentences(model.tokenizer, *item.split_question(), item)
    for choice_index, (ids, positions) in enumerate(sentences):
        for step, position in enumerate(positions):
            inputs = tuple(mask_id if i in positions[step:] else t for i, t in enumerate(ids))
            yield choice_index, ((), inputs, position), ids[position]


def _build_causal(model: LanguageModel, item: Item) -> Iterator[_Target]:
    """Predict to the end of the sentence, since the text after the mask depends on the choice."""
    tokenizer = model.tokenizer
    start_id = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    if start_id is None:
        raise LearnscopeError("The tokenizer has no BOS or EOS token to start a sentence with.")
    sentences = _tokenize_sentences(tokenizer, *item.split_question(), item, False)
    prefix_length = _count_prefix_tokens(sentences)
    for choice_index, (ids, _) in enumerate(sentences):
        for position in range(prefix_length, len(ids)):
            yield choice_index, ((), (start_id, *ids[:position]), position), ids[position]


def _build_seq2seq(model: LanguageModel, item: Item) -> Iterator[_Target]:
    tokenizer, (prefix, suffix) = model.tokenizer, item.split_question()
    if MASK not in item.question:
        source, prefix, suffix = item.question, "", ""
    elif tokenizer.mask_token:  # BART generates the whole sentence
        source = prefix + tokenizer.mask_token + suffix
    else:  # T5 generates the missing span between two sentinels
        source, prefix, suffix = f"{prefix}<extra_id_0>{suffix}", "<extra_id_0> ", "<extra_id_1>"
    source_ids, start_id = tuple(tokenizer(source).input_ids), model.config.decoder_start_token_id
    sentences = _tokenize_sentences(tokenizer, prefix, suffix, item)
    prefix_length = _count_prefix_tokens(sentences)
    for choice_index, (ids, _) in enumerate(sentences):
        inputs = (start_id, *ids[:-1])
        for position in range(prefix_length, len(ids) - (suffix == "<extra_id_1>")):
            yield choice_index, (source_ids, inputs, position), ids[position]


def _count_prefix_tokens(sentences: _Sentences) -> int:
    """Return how many tokens before the choice are common to all `sentences`."""
    length = min(positions[0] if positions else 0 for _, positions in sentences)
    prefixes = np.array([ids[:length] for ids, _ in sentences])
    return int(min(np.flatnonzero((prefixes != prefixes[0]).any(axis=0)), default=length))
