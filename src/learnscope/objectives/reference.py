"""Per-token log-probabilities under a reference model, cached across commands."""

import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from platformdirs import user_cache_path

from learnscope.data.examples import Example, Segment
from learnscope.errors import LearnscopeError, summarize_error
from learnscope.models.adapters import clone_without_adapter, is_adapter
from learnscope.models.base import ModelWrapper, require_finite
from learnscope.models.load import ModelSource, load_model
from learnscope.models.origin import find_initial_name
from learnscope.models.session import open_session
from learnscope.progress import log, show_progress

_SEGMENTS_PER_COMMIT = 512


class ReferenceModel:
    """The reference of `policy`, which is loaded on first use."""

    def __init__(
        self, policy: ModelWrapper, source: ModelSource | None, batch_tokens: int | None
    ) -> None:
        self._policy, self._source, self._batch_tokens = policy, source, batch_tokens
        self.is_given, self.is_used = source is not None, False

    @cached_property
    def source(self) -> ModelSource | None:
        """The given model, or else the one that the policy was trained from, if that is known."""
        policy = self._policy
        if self._source is not None:
            return self._source
        name = find_initial_name(policy)
        if not is_adapter(policy.module) or (name and Path(name, "adapter_config.json").is_file()):
            return name
        return policy.with_module(clone_without_adapter(policy.module))

    @cached_property
    def model(self) -> ModelWrapper:
        if self.source is None:
            raise LearnscopeError(
                "This objective needs a reference model, and the model does not record the one it "
                "was trained from. Pass that model as --reference."
            )
        policy = self._policy
        if isinstance(self.source, str):
            log.info("The reference model is %s.", self.source)
        model = load_model(self.source, device=str(policy.device))
        tokenizers = model.tokenizer or policy.tokenizer, policy.tokenizer or model.tokenizer
        vocabularies: Any = [
            tokenizer.get_vocab().items() if tokenizer else set() for tokenizer in tokenizers
        ]
        if model.kind != policy.kind or not vocabularies[0] <= vocabularies[1]:
            raise LearnscopeError(
                "The reference must be a language model with the model's tokenizer."
            )
        return model

    @cached_property
    def fingerprint(self) -> str:
        return self.model.compute_fingerprint()

    def get_token_log_probs(self, examples: Sequence[Example]) -> list[list[np.ndarray]]:
        """Return the log-probability of each scored token, by example and sequence."""
        terms = {
            _compute_digest(s): Example(e.row, None, segments=[s])
            for e in examples
            for s in e.segments
        }
        with _open_cache(self.fingerprint) as database:
            select = "SELECT key, value FROM log_probs WHERE key = ?"
            stored = dict(row for key in terms for row in database.execute(select, [key]))
            chunks = list(
                batched([key for key in terms if key not in stored], _SEGMENTS_PER_COMMIT)
            )
            for keys in show_progress(chunks, "Reference", delay=1):
                values = compute_token_log_probs(
                    self.model, [terms[k] for k in keys], self._batch_tokens
                )
                entries = {
                    key: v.astype("<f4").tobytes() for key, v in zip(keys, values, strict=True)
                }
                with database:
                    database.executemany("REPLACE INTO log_probs VALUES (?, ?)", entries.items())
                stored |= entries
        self.is_used, results = True, []
        for example in examples:
            sequences = [b""] * (example.segments[-1].sequence_index + 1)
            for segment in example.segments:
                sequences[segment.sequence_index] += stored[_compute_digest(segment)]
            results.append([np.frombuffer(data, "<f4").astype(np.float64) for data in sequences])
        return results


def compute_token_log_probs(
    model: ModelWrapper, examples: Sequence[Example], batch_tokens: int | None
) -> list[np.ndarray]:
    """Return the log-probabilities of each segment's scored tokens, computed in fp32."""
    terms = [Example(e.row, None, segments=[s]) for e in examples for s in e.segments]
    size = model.module.get_input_embeddings().weight.shape[0]  # type: ignore[operator]
    if any(max(s.inputs.max(), s.targets.max()) >= size for term in terms for s in term.segments):
        raise LearnscopeError(f"The rows have tokens outside the reference's vocabulary of {size}.")
    log_probs: dict[int, np.ndarray] = {}
    with open_session(model) as session:
        for batch, outputs in model.build_batcher(batch_tokens).map(session.forward, terms):
            counts = torch.bincount(outputs.segment_indices, minlength=len(batch.rows)).tolist()
            require_finite(
                outputs.segment_losses[:, None], [r.row for r in batch.rows], "reference loss"
            )
            values = (-outputs.token_losses).float().cpu().split(counts)
            log_probs.update(
                zip(batch.example_indices, map(torch.Tensor.numpy, values), strict=True)
            )
    return [log_probs[index] for index in range(len(terms))]


@contextmanager
def _open_cache(fingerprint: str) -> Iterator[sqlite3.Connection]:
    directory = Path(os.environ.get("LEARNSCOPE_CACHE") or user_cache_path("learnscope"))
    path = directory / f"reference-{fingerprint}.sqlite"
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path, timeout=600)) as database:
            database.execute(
                "CREATE TABLE IF NOT EXISTS log_probs (key BLOB PRIMARY KEY, value BLOB)"
            )
            yield database
    except (sqlite3.Error, OSError) as error:
        raise LearnscopeError(
            f"Cannot use the cache {path}: {summarize_error(error)}. Delete it, or set "
            "LEARNSCOPE_CACHE to a writable directory."
        ) from error


def _compute_digest(segment: Segment) -> bytes:
    ids: Any = np.concatenate([segment.inputs, segment.targets])
    return xxhash.xxh3_128_digest(ids.astype("<i8").tobytes())
