"""MC-QA: encodes the question with each choice, and scores the pair from one pooled vector."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor, nn

from learnscope.data.batching import Batch
from learnscope.data.examples import Example, Segment
from learnscope.errors import LearnscopeError
from learnscope.models.adapters import clone_merged
from learnscope.models.base import upcast_to_float32
from learnscope.models.load import find_model_file
from learnscope.models.text import LanguageModel
from learnscope.probe.heads import apply_linear_by_seed, replicate_parameter, sample_weights
from learnscope.probe.items import MASK, Item
from learnscope.probe.passes import ModelRunner


@dataclass(frozen=True)
class EncodedPairs:
    examples: list[Example]
    example_indices: Tensor
    """`[items, choices]` indices into `examples`, negative where the choice does not exist."""
    answers: Tensor

    @property
    def usable_indices(self) -> Tensor:
        return (self.example_indices[:, 0] >= 0).nonzero()[:, 0]


def encode_pairs(model: LanguageModel, items: Sequence[Item]) -> EncodedPairs:
    if model.kind == "seq2seq":
        raise LearnscopeError("Curves need a masked or causal model.")
    tokenizer, examples = model.tokenizer, list[Example]()
    indices = torch.full((len(items), max(len(item.choices) for item in items)), -1)
    for item_index, item in enumerate(items):
        if model.kind == "masked":
            question = item.question.replace(MASK, tokenizer.mask_token)
            encoded = tokenizer([question] * len(item.choices), list(item.choices), verbose=False)
        else:
            sentences = [choice.join(item.split_question()) for choice in item.choices]
            encoded = tokenizer(sentences, verbose=False)
        if max(map(len, encoded["input_ids"])) > model.row_tokenizer.context_length:
            continue
        for choice_index, ids in enumerate(encoded["input_ids"]):
            types = encoded["token_type_ids"][choice_index] if "token_type_ids" in encoded else ()
            token_types = np.array(types) if any(types) else None
            segment = Segment(np.array(ids), len(ids), token_types=token_types)
            indices[item_index, choice_index] = len(examples)
            examples.append(Example(item.row, None, segments=[segment]))
    return EncodedPairs(examples, indices, torch.tensor([item.answer for item in items]))


def clone_encoder(model: LanguageModel, trainable: bool) -> nn.Module:
    encoder = clone_merged(model.module).base_model
    assert isinstance(encoder, nn.Module)
    return copy.deepcopy(encoder).float().requires_grad_() if trainable else encoder


def pool_vectors(runner: ModelRunner, encoder: nn.Module, examples: Sequence[Example]) -> Tensor:
    """Return each example's hidden state at its first token, or at its last for a causal model."""

    def pool_batch(batch: Batch) -> Tensor:
        with runner.session.autocast():
            hidden = encoder(**runner.model.build_inputs(batch.segments)).last_hidden_state
        positions = [s.size - 1 if runner.model.kind == "causal" else 0 for s in batch.segments]
        return upcast_to_float32(hidden[range(len(positions)), positions])

    batches, vectors = zip(*runner.batcher.map(pool_batch, examples), strict=True)
    order = torch.tensor([index for batch in batches for index in batch.example_indices]).argsort()
    return torch.cat(vectors)[order]


def load_pooler(model: LanguageModel) -> tuple[Tensor, Tensor] | None:
    """Read the pooler's weight and bias from the checkpoint, since masked-LM classes drop them."""
    if not model.source_name or model.kind != "masked":
        return None
    if (path := find_model_file(model.source_name, "model.safetensors")) is None:
        return None
    with safe_open(path, "pt") as weights:
        keys = [key for key in weights.keys() if "pooler.dense." in key]  # noqa: SIM118
        tensors = {key.rpartition(".")[2]: weights.get_tensor(key) for key in keys}
    return (tensors["weight"], tensors["bias"]) if len(tensors) == 2 else None


class PairHeads(nn.Module):
    """A pooler and a new scoring layer for each seed. Any `encoder` is trained with them."""

    def __init__(
        self,
        width: int,
        pooler: tuple[Tensor, Tensor] | None,
        seeds: tuple[int, ...],
        encoder: nn.Module | None,
    ) -> None:
        super().__init__()
        weights, count = sample_weights(seeds, width + 1, width), len(seeds)
        self.pooler_weight = (
            replicate_parameter(pooler[0], count)
            if pooler
            else nn.Parameter(weights[:, 1:].clone())
        )
        self.pooler_bias = replicate_parameter(pooler[1] if pooler else torch.zeros(width), count)
        self.scorer_weight = nn.Parameter(weights[:, 0].clone())
        self.encoder = encoder

    def forward(self, vectors: Tensor, example_indices: Tensor) -> Tensor:
        """Map `[seeds, batch, choices, width]` vectors to scores."""
        hidden = apply_linear_by_seed(vectors, self.pooler_weight, self.pooler_bias).tanh()
        scores = (hidden * self.scorer_weight[:, None, None]).sum(-1)
        return scores.masked_fill(example_indices.to(scores.device) < 0, -torch.inf)
