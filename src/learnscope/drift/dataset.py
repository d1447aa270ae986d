"""One pass of a base and a tuned model over one dataset."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from learnscope.data.batching import Batch
from learnscope.data.examples import Example, SkippedRow, sample_evenly
from learnscope.drift.activations import Activations, record_activations
from learnscope.drift.alignment import VocabularyAlignment
from learnscope.drift.hidden import ActivationAccumulator, compute_layer_drifts
from learnscope.drift.results import DataDrift
from learnscope.drift.similarity import Representation
from learnscope.drift.summary import summarize_columns
from learnscope.errors import LearnscopeError
from learnscope.models.divergence import compute_divergences
from learnscope.models.outputs import ModelOutputs
from learnscope.models.session import ModelSession
from learnscope.models.text import LanguageModel
from learnscope.objectives.base import get_objective
from learnscope.settings.drift import DriftSettings
from learnscope.storage.cache import ArtifactCache
from learnscope.storage.tensors import Tensors

_OUTPUT_PREFIX = "output/"


@dataclass(frozen=True)
class _ForwardResult:
    collated: Any
    outputs: ModelOutputs
    activations: Activations


@dataclass
class DriftDataset:
    """Rows to compare on, and a cache of the base's forward passes within `free_cache_bytes`."""

    examples: Sequence[Example]
    skipped: list[SkippedRow]
    settings: DriftSettings
    free_cache_bytes: int
    _base_results: dict[tuple[int, int], _ForwardResult] = field(default_factory=dict)
    _base_representations: dict[str, Representation] = field(default_factory=dict)

    def compare_models(
        self,
        base: ModelSession,
        tuned: ModelSession,
        alignment: VocabularyAlignment,
        notes: list[str],
        cache: ArtifactCache,
    ) -> DataDrift:
        """Return the drift, append any caveats to `notes`, and store each chunk in `cache`."""
        settings, row_count = self.settings, len(self.examples)
        is_sampled = torch.zeros(row_count, dtype=torch.bool)
        if settings.similarity:
            is_sampled[sample_evenly(range(row_count), settings.similarity_rows)] = True
        batchers = (s.model.build_batcher(settings.batch_tokens) for s in (base, tuned))
        batcher = min(batchers, key=lambda batcher: batcher.max_tokens)
        # Each classifier pads with a different id.
        reuses_inputs = base.model.device == tuned.model.device and base.model.kind not in (
            "classifier",
            "image",
        )

        objectives = {example.objective for example in self.examples}
        reports_objective = (
            any(o and o.name != "sft" for o in objectives) and alignment.token_ids is None
        )

        def compare_batch(batch: Batch) -> tuple[_ForwardResult, _ForwardResult, Tensors]:
            before = self._get_base_result(base, batch)
            collated = before.collated
            if alignment.token_ids is not None or not reuses_inputs:
                collated = tuned.model.collate(alignment.translate_segments(batch.segments))
            after = self._run_forward(tuned, collated, batch)
            outputs = [
                get_objective(batch).select_predictions(r.outputs, batch) for r in (before, after)
            ]
            columns = compute_divergences(outputs[0], outputs[1], alignment.columns)
            if reports_objective:
                for prefix, result in (("base", before), ("tuned", after)):
                    columns[f"{prefix}_objective"] = _divide_row_losses(
                        batch, result.outputs, outputs[0]
                    )
            return before, after, _label_predictions(batch.split_segments(), outputs[0], columns)

        def compare_chunk(rows: slice) -> Tensors:
            accumulator, results = ActivationAccumulator(is_sampled[rows]), []
            for batch, (before, after, columns) in batcher.map(compare_batch, self.examples[rows]):
                accumulator.add_batch(batch.split_segments(), before.activations, after.activations)
                results.append(columns | {"owner": columns["owner"] + rows.start})
            merged = {name: torch.cat([result[name] for result in results]) for name in results[0]}
            order = np.lexsort((merged.pop("position"), merged["owner"]))
            outputs = {_OUTPUT_PREFIX + name: values[order] for name, values in merged.items()}
            return accumulator.to_tensors() | outputs

        stops = accumulate(map(len, batcher.split_chunks(self.examples)), initial=0)
        slices = {f"rows-{start}-{stop}": slice(start, stop) for start, stop in pairwise(stops)}
        chunks = cache.map(slices, compare_chunk, "Comparing")
        columns = {
            key.removeprefix(_OUTPUT_PREFIX): torch.cat([chunk[key] for chunk in chunks]).numpy()
            for key in sorted(chunks[0])
            if key.startswith(_OUTPUT_PREFIX)
        }
        drift = summarize_columns(base.model, columns, self.examples, self.skipped, settings.top)
        if not all(chunk["comparable"] for chunk in chunks):
            notes.append("Activations are not compared: the models' hidden layers differ.")
        elif layers := list(compute_layer_drifts(chunks, settings, self._base_representations)):
            metrics = {name: getattr(layers[-1], name) for name in ("cka", "cknna", "cknna_huh")}
            for name in ("activation_l1", "activation_l2"):
                metrics[name] = fmean(getattr(layer, name) for layer in layers)
            drift = replace(drift, layers=layers, **metrics)
        return drift

    def _get_base_result(self, base: ModelSession, batch: Batch) -> _ForwardResult:
        key = (id(batch.segments[0]), len(batch.segments))
        if key in self._base_results:
            return self._base_results[key]
        result = self._run_forward(base, base.model.collate(batch.segments), batch)
        byte_count = sum(t.nbytes for t in (result.outputs.features, *result.activations.values()))
        has_full_logits = isinstance(base.model, LanguageModel) and result.outputs.head is None
        if byte_count <= self.free_cache_bytes and not has_full_logits:
            self._base_results[key] = result
            self.free_cache_bytes -= byte_count
        return result

    def _run_forward(self, session: ModelSession, collated: Any, batch: Batch) -> _ForwardResult:
        if not (self.settings.activations or self.settings.similarity):
            return _ForwardResult(collated, session.model.forward(collated, session), {})
        with record_activations(session.model, len(batch.segments)) as activations:
            return _ForwardResult(collated, session.model.forward(collated, session), activations)


def _divide_row_losses(batch: Batch, outputs: ModelOutputs, predictions: ModelOutputs) -> Tensor:
    """Return each prediction's equal part of its row's loss under the objective."""
    losses = get_objective(batch).compute_row_losses(outputs, batch)
    row_indices = predictions.segment_indices // len(batch.rows[0].segments)
    return (losses / torch.bincount(row_indices))[row_indices]


def _label_predictions(batch: Batch, outputs: ModelOutputs, divergences: Tensors) -> Tensors:
    """Add each prediction's row index (`owner`), and its segment's position and weight."""
    segment_indices = outputs.segment_indices.cpu()
    if (is_nan := divergences["total_variation"].isnan().cpu()).any():
        raise LearnscopeError(
            f"A model's outputs on row {batch.rows[int(segment_indices[is_nan][0])].row} are not "
            "finite. It overflowed, or its weights contain NaN or infinity, as fp16 weights can."
        )
    positions = [0 if s.positions is None else s.positions[s.size // 2] for s in batch.segments]
    labels = {
        "owner": batch.example_indices,
        "position": positions,
        "weight": [abs(row.weight) * row.segments[0].weight for row in batch.rows],
    }
    columns = {name: values.cpu() for name, values in divergences.items()}
    return columns | {name: torch.tensor(v)[segment_indices] for name, v in labels.items()}
