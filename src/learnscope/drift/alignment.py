"""Checks that two models' outputs are comparable, and aligns their vocabularies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from learnscope.data.examples import Example, Segment
from learnscope.errors import LearnscopeError
from learnscope.models.base import ModelWrapper
from learnscope.models.divergence import LogitColumns
from learnscope.models.image import ImageClassifier
from learnscope.models.text import Classifier, TextModel


@dataclass(frozen=True)
class VocabularyAlignment:
    token_ids: Tensor | None = None
    """Each base token's id in the tuned model, or -1. None if the vocabularies are equal."""
    columns: LogitColumns | None = None
    note: str | None = None

    def translate_segments(self, segments: list[Segment]) -> list[Segment]:
        if self.token_ids is None:
            return segments
        ids = self.token_ids.numpy()
        return [
            replace(s, inputs=ids[s.inputs], source=None if s.source is None else ids[s.source])
            for s in segments
        ]


def align_vocabularies(
    base: ModelWrapper, tuned: ModelWrapper, examples: Sequence[Example]
) -> VocabularyAlignment:
    if base.kind != tuned.kind:
        raise LearnscopeError(
            f"The outputs of the base ({base.kind}) and the tuned model ({tuned.kind}) cannot be "
            "compared. For a classifier, use an earlier checkpoint with the same head as the base."
        )
    if isinstance(base, ImageClassifier) and isinstance(tuned, ImageClassifier):
        return VocabularyAlignment(None, _align_classes(base, tuned, examples))
    if not isinstance(base, TextModel) or not isinstance(tuned, TextModel):
        return VocabularyAlignment()
    token_ids, vocabularies = _map_token_ids(base, tuned, examples)
    if isinstance(base, Classifier) and isinstance(tuned, Classifier):
        return VocabularyAlignment(token_ids, _align_classes(base, tuned, examples))
    if token_ids is None:
        return VocabularyAlignment()
    columns = _build_logit_columns(*vocabularies)
    removed_count, added_count = int((columns.tuned < 0).sum()), int((columns.base < 0).sum())
    note = (
        f"{removed_count} tokens are only in the base vocabulary and {added_count} only in the "
        "tuned one. The KL to a model that lacks a token is infinite, and is omitted."
    )
    return VocabularyAlignment(token_ids, columns, note if removed_count or added_count else None)


def _map_token_ids(
    base: TextModel, tuned: TextModel, examples: Sequence[Example]
) -> tuple[Tensor | None, list[dict[str, int]]]:
    sizes = base.row_tokenizer.vocabulary_size, tuned.row_tokenizer.vocabulary_size
    if base.tokenizer is None:
        if sizes[0] != sizes[1]:
            raise LearnscopeError(f"Aligning vocabularies of sizes {sizes} requires a tokenizer.")
        return None, []
    tokenizers = base.tokenizer, tuned.tokenizer or base.tokenizer
    base_ids, tuned_ids = (
        {token: index for token, index in tokenizer.get_vocab().items() if index < size}
        for tokenizer, size in zip(tokenizers, sizes, strict=True)
    )
    if base_ids == tuned_ids and sizes[0] == sizes[1]:
        return None, []
    ids = torch.full((sizes[0],), -1)
    ids[list(base_ids.values())] = torch.tensor([tuned_ids.get(token, -1) for token in base_ids])
    for example in examples:
        tokens = [tokenizer.tokenize(example.text) for tokenizer in tokenizers]
        if tokens[0] != tokens[1] or any((ids[s.inputs] < 0).any() for s in example.segments):
            raise LearnscopeError(
                f"The two tokenizers ({len(base_ids)} and {len(tuned_ids)} tokens) split row "
                f"{example.row} differently, so the KL is undefined. Compare checkpoints that have "
                "the same tokenizer."
            )
    return ids, [base_ids, tuned_ids]


def _align_classes(
    base: Classifier | ImageClassifier,
    tuned: Classifier | ImageClassifier,
    examples: Sequence[Example],
) -> LogitColumns | None:
    are_pairs = all(getattr(example.objective, "name", "") == "reward" for example in examples)
    if are_pairs and len(base.label_space.names) == len(tuned.label_space.names) == 1:
        return None
    if (problem := base.label_space.problem) != "single_label":
        raise LearnscopeError(f"Drift compares distributions over classes, not {problem} outputs.")
    names = base.label_space.names, tuned.label_space.names
    if len(names[0]) != len(names[1]):
        raise LearnscopeError(f"The classifiers have different classes: {names[0]} and {names[1]}.")
    if names[0] == names[1] or set(names[0]) != set(names[1]):  # equal, or only renamed
        return None
    return _build_logit_columns(*({name: i for i, name in enumerate(labels)} for labels in names))


def _build_logit_columns(base: dict[str, int], tuned: dict[str, int]) -> LogitColumns:
    """List the base's outcomes at their base indices, then those that only `tuned` has."""
    names_by_index = {index: name for name, index in base.items()}
    names = [names_by_index.get(index, "") for index in range(max(names_by_index) + 1)]
    names += [name for name in tuned if name not in base]
    return LogitColumns(*(torch.tensor([ids.get(n, -1) for n in names]) for ids in (base, tuned)))
