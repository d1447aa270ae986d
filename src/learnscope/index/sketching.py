"""Sketchers that are consistent with an index, and the queries that they sketch."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import batched, islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from learnscope.data import rows
from learnscope.data.examples import Example
from learnscope.data.tokenization import PARTIAL_REPLY_COLUMN
from learnscope.data.values import UnusableRowError, get_column_value, is_blank
from learnscope.errors import LearnscopeError
from learnscope.gradients.content import ContentWeighting
from learnscope.gradients.layers.autograd import AutogradAdapter
from learnscope.gradients.projection import Projection, draw_projections
from learnscope.gradients.selection import find_layers, find_layers_by_name
from learnscope.gradients.sketch import Sketcher
from learnscope.gradients.verification import verify_layers
from learnscope.index.migrations import verify_legacy_index
from learnscope.index.reader import IndexReader, Manifest
from learnscope.models.base import ModelWrapper
from learnscope.models.text import TextModel
from learnscope.objectives.encoding import RowEncoder
from learnscope.progress import log, show_progress
from learnscope.settings.index import IndexSettings
from learnscope.storage.tensors import read_tensors, write_tensors

_PROJECTIONS_FILE = "projections.safetensors"


def create_sketcher(
    model: ModelWrapper, settings: IndexSettings, examples: Sequence[Example]
) -> Sketcher:
    """Return the sketcher of a new index, verified on `examples`."""
    layers = find_layers(model, settings.modules, settings.exclude_modules)
    capture = verify_layers(model, layers, examples, settings.batch_tokens)
    content = (
        ContentWeighting(isinstance(model, TextModel)) if settings.gradient == "content" else None
    )
    projections = draw_projections(capture.layers, settings.projection_dim, settings.seed)
    return Sketcher(capture, projections, content)


def load_sketcher(
    encoder: RowEncoder, settings: IndexSettings, directory: Path, examples: Sequence[Example]
) -> Sketcher:
    """Return the sketcher of the index in `directory`, verified on `examples`."""
    model, manifest = encoder.model, Manifest.read(directory)
    layers = [
        AutogradAdapter.from_layer(x, model.module) if x.name in manifest.autograd_layers else x
        for x in find_layers_by_name(model, manifest.layers)
    ]
    capture = verify_layers(model, layers, examples, settings.batch_tokens, allow_fallback=False)
    if failed_names := set(manifest.layers) - {layer.name for layer in capture.layers}:
        message = "%s does not cover %d of its layers, such as %s. Index again to cover them."
        log.warning(message, directory, len(failed_names), min(failed_names))
    content = (
        ContentWeighting(isinstance(model, TextModel)) if settings.gradient == "content" else None
    )
    if content:
        path = directory / _PROJECTIONS_FILE
        if (stored := read_tensors(path, not manifest.checksummed)) is None:
            raise LearnscopeError(f"{path} is missing or damaged. Index again.")
        projections = [
            Projection(stored[f"{x.name}/outputs"], stored[f"{x.name}/inputs"]) for x in layers
        ]
    else:
        projections = draw_projections(layers, settings.projection_dim, settings.seed)
    sketcher = Sketcher(replace(capture, layers=layers), projections, content)
    verify_legacy_index(sketcher, encoder, directory, manifest)
    return sketcher


def save_projections(sketcher: Sketcher, directory: Path) -> None:
    """Store fitted projections, which cannot be regenerated from a seed."""
    tensors = {
        f"{layer.name}/{side}": matrix.contiguous()
        for layer, projection in zip(sketcher.capture.layers, sketcher.projections, strict=True)
        for side, matrix in (("outputs", projection.outputs), ("inputs", projection.inputs))
    }
    write_tensors(directory / _PROJECTIONS_FILE, tensors)


@dataclass(frozen=True)
class Queries:
    """Queries and their `[queries, layers, p * p]` sketches, reusable across searches."""

    examples: list[Example]
    sketches: Tensor
    sketcher_key: str
    """Identifies the model and the projection."""

    @property
    def usable_indices(self) -> list[int]:
        return [index for index, example in enumerate(self.examples) if not example.problem]

    def group_by_column(self, column: str, source_name: str) -> list[list[int]]:
        """Return the usable indices for each value of `column`, in order of first appearance."""
        groups: dict[str, list[int]] = {}
        for index in self.usable_indices:
            if (label := get_label(self.examples[index].record, column)) is None:
                raise LearnscopeError(f"Row {index} of {source_name} has no `{column}`. Add one.")
            groups.setdefault(label, []).append(index)
        return list(groups.values())

    def sum_by_column(self, column: str, key_column: str | None = None) -> "Queries":
        """Return one query for each value of `column`, whose sketch is the group's sum."""
        groups, examples = self.group_by_column(column, "the queries"), []
        for group in groups:
            members = [self.examples[index] for index in group]
            if key_column and len({get_label(m.record, key_column) for m in members}) > 1:
                raise LearnscopeError(f"Queries with the same `{column}` differ in `{key_column}`.")
            examples.append(replace(members[0], text=" + ".join(m.text for m in members)))
        sums = torch.stack([self.sketches[group].sum(0) for group in groups])
        return Queries(examples, sums, self.sketcher_key)


def get_label(record: Any, column: str) -> str | None:
    """Return a column's value as normalized text, so that 3 in JSON equals "3" in a table."""
    value = get_column_value(record, column)
    return None if is_blank(value) else str(value).strip().casefold()


def build_question_row(
    question: Any, answer: str, model: ModelWrapper, reader: IndexReader, settings: IndexSettings
) -> dict[str, Any]:
    """Return a query that scores only `answer`, with the separator of the indexed rows."""
    if not isinstance(question, str):
        raise LearnscopeError("With `answer`, the query must be one string.")
    if model.kind in ("classifier", "image"):
        return {"text": question, "label": answer}
    is_separated = []
    for record in islice(reader.iter_records(), 100):
        with suppress(UnusableRowError):
            if (row := rows.parse_row(record, settings)).completion:
                is_separated.append(rows.has_separator(row.prompt or "", row.completion))
    has_template = settings.chat_template and getattr(model.tokenizer, "chat_template", None)
    needs_separator = (
        model.kind != "seq2seq" and not has_template and 2 * sum(is_separated) >= len(is_separated)
    )
    if needs_separator and not rows.has_separator(question, answer):
        answer = f" {answer}"
    return {"prompt": question, "completion": answer, PARTIAL_REPLY_COLUMN: True}


def sketch_examples(sketcher: Sketcher, examples: Sequence[Example]) -> Tensor:
    with (
        sketcher.capture.open_session() as session,
        show_progress(None, "Queries", total=len(examples), delay=1) as progress,
    ):
        chunks = batched(examples, 512)
        return torch.cat(
            [sketcher.sketch(session, chunk, on_rows=progress.update).values for chunk in chunks]
        )
