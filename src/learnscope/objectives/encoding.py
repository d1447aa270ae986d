"""The one path from a data source to examples, under one model and one set of options."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice, tee
from typing import Any

from learnscope.data.digests import compute_rows_digest
from learnscope.data.examples import Example, list_skipped_rows, report_skipped_rows
from learnscope.data.readers import (
    IN_MEMORY_SOURCE,
    DataSource,
    get_source_name,
    normalize_column_name,
)
from learnscope.data.values import UnusableRowError, parse_number
from learnscope.errors import LearnscopeError
from learnscope.models.base import ModelWrapper
from learnscope.models.image import ImageClassifier
from learnscope.models.load import ModelSource
from learnscope.models.text import Classifier
from learnscope.objectives.base import OBJECTIVES, Objective, infer_objective
from learnscope.objectives.labels import label_by_prediction
from learnscope.objectives.reference import ReferenceModel
from learnscope.progress import log
from learnscope.settings.base import TRAINER_MASKS, ReadSettings
from learnscope.storage.relocation import is_missing_path
from learnscope.storage.serialization import compute_json_digest

REFERENCE_INPUT = "reference weights"
_INSPECTED_ROW_COUNT = 128


class RowEncoder:
    """Encodes training rows. `reference` applies unless `settings` names one."""

    def __init__(
        self, model: ModelWrapper, settings: ReadSettings, reference: ModelSource | None = None
    ) -> None:
        self.model, self.settings, self._objectives = model, settings, dict[str, Objective]()
        batch_tokens = getattr(settings, "batch_tokens", None)
        self.reference = ReferenceModel(model, settings.reference or reference, batch_tokens)
        self._announced_names = {"sft", settings.objective}
        if settings.objective:
            self.get_objective(settings.objective)

    @cached_property
    def query_encoder(self) -> "QueryEncoder":
        return QueryEncoder(self)

    def get_objective(self, name: str) -> Objective:
        if name not in OBJECTIVES:
            raise LearnscopeError(
                f"Unknown objective `{name}`. Choose from: {', '.join(OBJECTIVES)}."
            )
        if name not in self._objectives:
            self._objectives[name] = self._build_objective(OBJECTIVES[name])
        return self._objectives[name]

    def with_model(self, model: ModelWrapper) -> "RowEncoder":
        """Return this encoder, with the same objectives, for another checkpoint of the model."""
        encoder = copy.copy(self)
        encoder.model = model
        return encoder

    def compute_fingerprint(self) -> str:
        """Return the model's fingerprint, extended by the objective's own inputs."""
        fingerprint, name = self.model.compute_fingerprint(), self.settings.objective
        key = self.get_objective(name).get_cache_key() if name else None
        weights_digest = fingerprint.partition("+")[0]
        return f"{weights_digest}+{compute_json_digest([fingerprint, key])}" if key else fingerprint

    def get_reference_inputs(self) -> dict[str, str]:
        """Return the reference's fingerprint by its name in run records, if any row has used it."""
        return {REFERENCE_INPUT: self.reference.fingerprint} if self.reference.is_used else {}

    def read_records(self, source: DataSource, strict: bool = True) -> Iterator[Any]:
        """Stream records. Without `strict`, a renamed column may be absent."""
        columns = OBJECTIVES[self.settings.objective or "sft"].columns
        records, sample = tee(self.model.read_records(source, self.settings, strict, columns))
        head = islice(copy.copy(sample), 0 if self.model.kind == "custom" else _INSPECTED_ROW_COUNT)
        for name in dict.fromkeys(map(self._select_objective, head)):
            self.get_objective(name).fit(copy.copy(sample))
            if name not in self._announced_names:
                log.info("The columns imply the %s objective. --objective overrides it.", name)
                self._announced_names.add(name)
        return records

    def encode(self, records: Sequence[Any], first_row: int = 0) -> list[Example]:
        examples = [self._encode_row(record, row) for row, record in enumerate(records, first_row)]
        for objective in self._objectives.values():
            usable = [e for e in examples if e.objective is objective and e.segments]
            for example in objective.prepare_examples(usable) if usable else ():
                examples[example.row - first_row] = example
        return examples

    def read_examples(self, source: DataSource, strict: bool = True) -> tuple[list[Example], str]:
        """Return every row, in memory, and the digest of the records."""
        records = list(self.read_records(source, strict))
        return self.encode(records), compute_rows_digest(records)

    def read_queries(self, source: DataSource) -> list[Example]:
        queries = self.query_encoder.read_examples(source, strict=False)[0]
        if isinstance(self.model, Classifier | ImageClassifier):
            queries = [label_by_prediction(self.model, query, self.settings) for query in queries]
        name = get_source_name(source).replace(IN_MEMORY_SOURCE, "the queries")
        report_skipped_rows(list_skipped_rows(queries), len(queries), name)
        return queries

    def _build_objective(self, objective_class: type[Objective]) -> Objective:
        return objective_class(self.model, self.settings, self.reference)

    def _select_objective(self, record: Any) -> str:
        if self.settings.objective or self.settings.loss_mask == "text":
            return self.settings.objective or "sft"
        # A row whose label or advantage is blank keeps the other rows' objective, and is skipped.
        names = {*map(normalize_column_name, record)} if isinstance(record, Mapping) else set()
        others = (name for name, other in self._objectives.items() if names & set(other.columns))
        return infer_objective(self.model, record) or next(others, "sft")

    def _encode_row(self, record: Any, row: int) -> Example:
        objective = self.get_objective(self._select_objective(record))
        try:
            example = objective.encode_row(record)
            if not (weight := read_row_weight(record, row, self.settings.weight_column)):
                return Example(row, record, example.text, problem="its weight is 0")
        except UnusableRowError as error:
            return Example(row, record, error.text, problem=str(error), objective=objective)
        return replace(example, row=row, record=record, objective=objective, weight=weight)


class QueryEncoder(RowEncoder):
    """Encodes queries and keep rows, whose own columns select their objective.

    A trainer's mask and truncation describe its rows only, so a query's whole reply is scored.
    """

    def __init__(self, rows: RowEncoder) -> None:
        settings = replace(rows.settings, weight_column=None)
        if settings.loss_mask in TRAINER_MASKS:
            settings = replace(settings, loss_mask="assistant", max_length=None, truncate=False)
        self.model, self.settings, self._objectives, self._rows = rows.model, settings, {}, rows
        self._announced_names = set(OBJECTIVES)

    @cached_property
    def reference(self) -> ReferenceModel:  # type: ignore[override]
        """Unless the rows have one, the model is its own. That changes only a query's scale."""
        reference = self._rows.reference
        is_needed = (
            reference.is_given or reference.is_used or self.settings.objective in ("dpo", "kto")
        )
        if is_needed and reference.source is not None and not is_missing_path(reference.source):
            return reference
        return ReferenceModel(self.model, self.model, None)

    def _build_objective(self, objective_class: type[Objective]) -> Objective:
        settings, name = self.settings, objective_class.name
        if name != settings.objective:
            settings = replace(settings, beta=None, loss_type=None, loss_options=())
        elif name == "dpo":  # the other types have no gradient, or a reversed one, at large margins
            settings = replace(settings, loss_type=None)
        return objective_class(self.model, settings, None if name == "sft" else self.reference)

    def _select_objective(self, record: Any) -> str:
        name = self.settings.objective or "sft"
        is_accepted = OBJECTIVES[name].accepts_row(record)
        return infer_objective(self.model, record) or (name if is_accepted else "sft")


def read_row_weight(record: Any, row: int, column: str | None) -> float:
    try:
        return 1.0 if column is None else parse_number(record, column)
    except UnusableRowError as error:
        raise LearnscopeError(
            f"Row {row} has no weight: {error}. Each row needs one, such as 0.5."
        ) from None
