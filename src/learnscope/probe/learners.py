"""Encodes each set of items once, then trains and tests heads on it at every training size."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import batched

import torch
from torch import Tensor, nn

from learnscope.data.examples import Example, sample_evenly
from learnscope.models.precision import FP32, Precision, apply_precision, choose_precision
from learnscope.models.session import ModelSession, open_session
from learnscope.models.text import LanguageModel
from learnscope.probe import heads, pairs
from learnscope.probe.fit import HeadTrainingSpec, Scorer, train_heads
from learnscope.probe.items import Item
from learnscope.probe.passes import ModelRunner
from learnscope.probe.scoring import ScoredItems, score_items
from learnscope.settings.probe import Method, ProbeSettings
from learnscope.storage.cache import ArtifactCache
from learnscope.storage.serialization import compute_json_digest

_LEARNING_RATES = {"mlp": 5e-5, "linear": 1e-3, "qa": 1e-3, "qa-full": 1e-5}
_PRECISION_CHECK_ITEM_COUNT = 8
_CPU_BATCH_TOKENS = 1536  # no activations are stored for a backward pass
_Splits = list[tuple[Sequence[Item], Precision]]
"""The training items and then each test set, with the precision to encode them in."""
_EncodedSplit = ScoredItems | pairs.EncodedPairs
_Heads = tuple[nn.Module, list[Scorer]]
"""Untrained heads, and their scorer for each split."""
_Encoding = tuple[Sequence[_EncodedSplit], Callable[[ModelSession, tuple[int, ...]], _Heads]]
"""The encoded splits, and a function from the training session and the seeds to new heads."""


class Learner:
    """Requires an open session on `model`, with gradients disabled."""

    def __init__(
        self, model: LanguageModel, settings: ProbeSettings, cache: ArtifactCache | None = None
    ) -> None:
        """`cache` stores finished curve points, and must be specific to `model` and `settings`."""
        self.model, self.settings, self.cache = model, settings, cache or ArtifactCache(None)
        default_tokens = _CPU_BATCH_TOKENS if model.device.type == "cpu" else None
        self.batcher = model.build_batcher(settings.batch_tokens or default_tokens)
        self._scores: dict[tuple, ScoredItems] = {}
        self._training_precision: Precision | None = None

    @cached_property
    def head(self) -> heads.PretrainedHead:
        return heads.find_head(self.model)

    def score_items(
        self, items: Sequence[Item], capture_vectors: bool, precision: Precision = FP32
    ) -> ScoredItems:
        key = (capture_vectors, precision, *items)
        if key not in self._scores:
            layer = (self.head.dense or self.head.output) if capture_vectors else None
            with open_session(self.model, precision) as session:
                runner = ModelRunner(self.model, session, self.batcher)
                self._scores[key] = score_items(runner, items, self.settings.normalise, layer)
        return self._scores[key]

    def compute_accuracies(
        self, method: Method, train: Sequence[Item], tests: Sequence[Sequence[Item]]
    ) -> tuple[list[int], Tensor]:
        """Return the training sizes that `train` allows, and `[sizes, tests, seeds]` accuracies."""
        settings, precision = self.settings, self._choose_training_precision(train)
        encode = self._encode_cloze if method in ("mlp", "linear") else self._encode_pairs
        splits, build_heads = encode(method, [(train, precision), *((t, FP32) for t in tests)])
        usable = splits[0].usable_indices

        def run_trial(spec: HeadTrainingSpec) -> dict[str, Tensor]:
            with open_session(self.model, precision) as session:
                module, scorers = build_heads(session, spec.seeds)
                with apply_precision(precision, module, self.model.device):
                    train_heads(module, scorers[0], splits[0].answers, usable, spec)
                    evaluate = partial(_compute_accuracy, len(spec.seeds))
                    return {"right": torch.stack(list(map(evaluate, scorers[1:], splits[1:])))}

        sizes = sorted({size for size in settings.sizes if size <= len(usable)}) or [len(usable)]
        # An encoder is too large to replicate for each seed.
        groups = [(seed,) for seed in settings.seeds] if method == "qa-full" else [settings.seeds]
        lr = settings.lr or _LEARNING_RATES[method]
        specs = [HeadTrainingSpec(n, seeds, settings.epochs, lr) for n in sizes for seeds in groups]
        curve_digest = compute_json_digest([method, train, tests])
        units = {f"{curve_digest}-{compute_json_digest(spec)}": spec for spec in specs}
        accuracies = [entry["right"] for entry in self.cache.map(units, run_trial, "Curve")]
        return sizes, torch.stack([torch.cat(runs, 1) for runs in batched(accuracies, len(groups))])

    def _choose_training_precision(self, items: Sequence[Item]) -> Precision:
        """Return the fastest precision that preserves the direction of the pooled vectors."""
        if self._training_precision is None:
            sample = sample_evenly(items, _PRECISION_CHECK_ITEM_COUNT)
            examples = pairs.encode_pairs(self.model, sample).examples
            self._training_precision = choose_precision(
                "auto", self._compute_frozen_vectors, examples, self.model.device
            )
        return self._training_precision

    def _compute_frozen_vectors(self, precision: Precision, examples: Sequence[Example]) -> Tensor:
        model, encoder = self.model, pairs.clone_encoder(self.model, trainable=False)
        with (
            open_session(model, precision) as session,
            apply_precision(precision, encoder, model.device),
        ):
            return pairs.pool_vectors(ModelRunner(model, session, self.batcher), encoder, examples)

    def _encode_cloze(self, method: Method, splits: _Splits) -> _Encoding:
        encoded = [self.score_items(items, True, precision) for items, precision in splits]
        tokens = torch.cat([split.tokens.flatten() for split in encoded]).unique()

        def build_heads(_: ModelSession, seeds: tuple[int, ...]) -> _Heads:
            with open_session(self.model):  # the pretrained head's logits are computed in fp32
                module = heads.ClozeHeads(self.head, tokens, seeds, is_mlp=method == "mlp")
                return module, [module.build_scorer(split) for split in encoded]

        return encoded, build_heads

    def _encode_pairs(self, method: Method, splits: _Splits) -> _Encoding:
        model, is_frozen = self.model, method == "qa"
        encoded = [pairs.encode_pairs(model, items) for items, _ in splits]
        pooler = pairs.load_pooler(model)
        frozen_vectors = [
            self._compute_frozen_vectors(precision, split.examples)
            for split, (_, precision) in zip(encoded, splits, strict=True)
            if is_frozen
        ]

        def build_heads(session: ModelSession, seeds: tuple[int, ...]) -> _Heads:
            encoder = None if is_frozen else pairs.clone_encoder(model, trainable=True)
            module = pairs.PairHeads(model.config.hidden_size, pooler, seeds, encoder)
            runner = ModelRunner(model, session, self.batcher)

            def score_batch(split_index: int, batch: Tensor) -> Tensor:
                indices = encoded[split_index].example_indices[batch]
                if encoder is None:
                    return module(frozen_vectors[split_index][indices], indices)
                examples = [encoded[split_index].examples[i] for i in indices.flatten().tolist()]
                vectors = pairs.pool_vectors(runner, encoder, examples)
                return module(vectors.unflatten(0, indices.shape), indices)

            return module.to(model.device), [partial(score_batch, i) for i in range(len(splits))]

        return encoded, build_heads


def _compute_accuracy(seed_count: int, scorer: Scorer, split: _EncodedSplit) -> Tensor:
    is_correct = [
        scorer(batch.expand(seed_count, -1)).argmax(-1).cpu() == split.answers[batch]
        for batch in split.usable_indices.split(512)
    ]
    return torch.cat(is_correct, dim=1).float().mean(1)
