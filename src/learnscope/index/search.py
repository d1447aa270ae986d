"""The public interface for building, opening and searching an index."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor

from learnscope.data.digests import compute_record_digest, compute_rows_digest
from learnscope.data.examples import Example
from learnscope.data.readers import DataSource
from learnscope.errors import LearnscopeError
from learnscope.gradients.sketch import Sketcher
from learnscope.index import transforms
from learnscope.index.approximate import search_approximately
from learnscope.index.build import BuildSummary, write_index
from learnscope.index.matches import MatchBuilder, MatchExplainer
from learnscope.index.model import IndexModelLoader
from learnscope.index.reader import IndexReader
from learnscope.index.rerank import rerank_rows
from learnscope.index.retrieval import RETRIEVAL_DEPTH, compute_retrieval_metrics
from learnscope.index.scoring import BM25Scorer, GradientScorer, Scorer, iter_combined_blocks
from learnscope.index.sketching import Queries, build_question_row, sketch_examples
from learnscope.influence.ranking import merge_top_rows
from learnscope.influence.results import QueryResult, SearchResult
from learnscope.models.base import ModelWrapper
from learnscope.models.load import ModelSource, load_model
from learnscope.models.task import Task
from learnscope.objectives.recorded import resolve_settings
from learnscope.progress import log
from learnscope.report.page import render_page
from learnscope.settings.index import IndexSettings, SearchSettings
from learnscope.settings.options import IndexOptions, SearchOptions
from learnscope.storage.run_directory import check_output_directory, open_run, read_run_record

QuerySource = str | Mapping[str, Any] | DataSource | Queries
"""A `str` is the text of one query, a mapping is one row, and a `Path` is a file of rows."""

_MIN_CONTENT_DIM = 64


def build_index(
    model: ModelSource,
    data: DataSource,
    out: str | Path,
    *,
    tokenizer: Any = None,
    task: Task | None = None,
    **options: Unpack[IndexOptions],
) -> "Index":
    """Index the gradient of every row. Repeating the call resumes, or adds the data's new rows.

    Args:
        out: The index directory.
        options: The fields of `IndexSettings`, which are the command's flags.
    Returns:
        The open index, with the build's `summary`.
    Raises:
        LearnscopeError: No row is usable, or `out` has another model, other rows or settings.
    """
    settings, directory = IndexSettings.parse(options), Path(out).expanduser()
    check_output_directory(out, "index")
    wrapper = load_model(model, tokenizer=tokenizer, task=task, device=settings.device)
    settings, data = resolve_settings(IndexSettings, options, wrapper, data, out)
    reference = options.get("reference")
    summary = write_index(wrapper, data, directory, settings, reference)
    return Index(directory, wrapper, summary=summary, reference=reference)


def open_index(
    path: str | Path,
    model: ModelSource | None = None,
    *,
    tokenizer: Any = None,
    task: Task | None = None,
    device: str | None = None,
) -> "Index":
    """Return the index in the directory `path`.

    Args:
        model: Required if the index was built from an in-memory model, or the model has moved.
    Raises:
        LearnscopeError: The index is missing, unfinished or damaged.
    """
    wrapper = None
    if model is not None:
        wrapper = load_model(model, tokenizer=tokenizer, task=task, device=device)
    return Index(Path(path).expanduser(), wrapper, device)


class Index:
    """A searchable gradient index, returned by `build_index` and `open_index`.

    Its methods raise `LearnscopeError` if a shard is damaged, no query is usable, the options
    conflict, or the model is not the indexed one. `options` are the fields of `SearchSettings`.
    """

    def __init__(
        self,
        path: Path,
        model: ModelWrapper | None = None,
        device: str | None = None,
        summary: BuildSummary | None = None,
        reference: ModelSource | None = None,
    ) -> None:
        self.path, self.reader, self.summary = path, IndexReader(path), summary
        overrides = {"device": device, "append": False}
        self.settings = IndexSettings.from_config(self.reader.manifest.settings | overrides)
        self._loader = IndexModelLoader(self.reader, self.settings, model, reference)

    def __len__(self) -> int:
        return self.reader.row_count

    @property
    def model(self) -> ModelWrapper:
        return self._loader.get_model()

    @property
    def sketcher(self) -> Sketcher:
        return self._loader.get_sketcher()

    def sketches(self) -> Tensor:
        """Return every stored sketch as one `[rows, layers, p * p]` tensor."""
        return torch.cat([block for _, block in self.reader.iter_blocks()])

    def sketch(self, queries: QuerySource) -> Queries:
        """Return `queries` with their sketches, which `search` and `scores` then reuse."""
        if isinstance(queries, Queries) and queries.sketcher_key == self._sketcher_key:
            return queries
        examples = self._read_queries(queries)
        sketches = sketch_examples(self._loader.get_sketcher(examples), examples)
        return Queries(examples, sketches, self._sketcher_key)

    def attach_sketches(self, queries: QuerySource, sketches: Tensor) -> Queries:
        """Return `queries` with `sketches` that an earlier call of `sketch` computed."""
        return Queries(self._read_queries(queries), sketches, self._sketcher_key)

    def search(
        self,
        queries: QuerySource,
        *,
        answer: str | None = None,
        out: str | Path | None = None,
        data: DataSource | None = None,
        **options: Unpack[SearchOptions],
    ) -> SearchResult:
        """Find the rows that most decrease (or with `harmful`, increase) each query's loss.

        Args:
            answer: The answer or label to score. A text query is then its question.
            out: A directory for `results.json` and a report with token heatmaps.
            data: The indexed rows, which `rerank` requires if they are tensors.
        Returns:
            Each query's matches, and with `key_column` the retrieval metrics.
        """
        check_output_directory(out, "search")
        if answer is not None:
            queries = build_question_row(queries, answer, self.model, self.reader, self.settings)
        index, settings = self._resolve_options(options)
        queries, scorer = index._build_scorer(queries, settings)
        usable_indices, largest = queries.usable_indices, not settings.harmful
        examples = [queries.examples[i] for i in usable_indices]
        count = settings.rerank or max(settings.top, RETRIEVAL_DEPTH if settings.key_column else 0)
        if settings.approximate and isinstance(scorer, GradientScorer):
            sketches = queries.sketches[usable_indices]
            scores, rows = search_approximately(scorer, sketches, count, largest)
        else:
            blocks = iter_combined_blocks(scorer, settings)
            scores, rows = merge_top_rows(blocks, self.reader.is_usable, count, largest)
        if settings.rerank:
            scores, rows = rerank_rows(self._loader, examples, rows, settings, data)
        explainer = None
        if isinstance(scorer, GradientScorer):
            if settings.explain or (out is not None and not settings.rerank):
                explainer = MatchExplainer(index.sketcher, index._loader.encoder, scorer, settings)
        elif settings.explain:
            raise LearnscopeError("BM25 scores have no gradients to explain. Remove --explain.")
        matches = MatchBuilder(index.reader, examples, settings, explainer).build(scores, rows)
        if settings.combine == "each":
            matches_by_query = dict(zip(usable_indices, matches, strict=True))
            results = [
                QueryResult(example.text, matches_by_query.get(i, []), example.problem)
                for i, example in enumerate(queries.examples)
            ]
        else:
            title = f"The {settings.combine} over {len(examples)} queries"
            results = [QueryResult(title, matches[0])]
        metrics = None
        if settings.key_column:
            query_records = [example.record for example in examples]
            row_records = self.reader.read_records(rows.unique().tolist())
            metrics = compute_retrieval_metrics(
                query_records, row_records, rows.numpy(), settings.key_column, settings.group_column
            )
        description = settings.describe_score()
        if isinstance(scorer, GradientScorer) and scorer.baseline:
            description += ", by advantage and relative to the prompt's other rollouts"
        result = SearchResult(results, description, settings.harmful, metrics)
        return self._write_result(result, out, settings, queries.examples)

    def scores(self, queries: QuerySource, **options: Unpack[SearchOptions]) -> np.ndarray:
        """Return all `[queries, rows]` scores. A query or row that cannot be scored has zeros."""
        index, settings = self._resolve_options(options)
        if settings.rerank:
            raise LearnscopeError("`rerank` requires `search`. For all rows, use `score_rows`.")
        queries, scorer = index._build_scorer(queries, settings)
        scores = torch.cat([block for _, block in iter_combined_blocks(scorer, settings)], dim=1)
        if settings.combine != "each":
            return scores.numpy()
        matrix = np.zeros((len(queries.examples), len(self)), dtype=np.float32)
        matrix[queries.usable_indices] = scores.numpy()
        return matrix

    def self_influence(self, **options: Unpack[SearchOptions]) -> np.ndarray:
        """Return each row's influence on its own loss. Outliers and mislabeled rows score high."""
        index, settings = self._resolve_options(options)
        if settings.balance_groups or settings.score == "bm25":
            raise LearnscopeError("Self-influence cannot be balanced, or scored with BM25.")
        if settings.rerank or settings.approximate:
            raise LearnscopeError("Self-influence does not support --rerank or --approximate.")
        pipeline = index._build_pipeline(replace(settings, sides="both"), None)
        return pipeline.compute_row_norms().square().numpy()

    def most_self_influential(
        self, *, out: str | Path | None = None, **options: Unpack[SearchOptions]
    ) -> SearchResult:
        """Return the `top` rows by `self_influence`, and write them to any directory `out`."""
        settings = SearchSettings.parse(options)
        blocks = [(0, torch.from_numpy(self.self_influence(**options))[None])]
        ranking = merge_top_rows(blocks, self.reader.is_usable, settings.top, not settings.harmful)
        matches = MatchBuilder(self.reader, [], settings).build(*ranking)[0]
        result = SearchResult([QueryResult("Each row's self-influence", matches)], "self-influence")
        return self._write_result(result, out, settings, [])

    @cached_property
    def content(self) -> "Index":
        """The index of the same rows' content gradients, built in a subdirectory on first use."""
        if self.settings.gradient == "content":
            return self
        directory = self.path / "content"
        if not IndexReader.has_row_count(directory, len(self)):
            if self.model.kind == "custom":
                raise LearnscopeError(
                    'This index does not store its tensors. Build another with gradient="content".'
                )
            log.info("Sketching the rows' content gradients, once, into %s.", directory)
            dim = max(_MIN_CONTENT_DIM, self.settings.projection_dim)
            settings = replace(self.settings, gradient="content", projection_dim=dim)
            write_index(self.model, _StoredRecords(self.reader), directory, settings)
        return Index(directory, self.model)

    @property
    def _sketcher_key(self) -> str:
        projections_path = self.path.resolve() if self.settings.gradient == "content" else None
        return ascii([self.reader.manifest.fingerprint, asdict(self.settings), projections_path])

    def _write_result(
        self, result: SearchResult, out: Any, settings: SearchSettings, queries: list[Example]
    ) -> SearchResult:
        if out is not None:
            inputs = read_run_record(self.path)["inputs"]
            inputs["queries"] = compute_rows_digest(query.record for query in queries)
            config = {"index": self.path.resolve(), **asdict(settings)}
            with open_run(out, "search", config, inputs) as run:
                run.write_results(result, render_page("search", result=result))
        return result

    def _resolve_options(self, options: Mapping[str, Any]) -> tuple["Index", SearchSettings]:
        """Return the index to search, which is `self` or `self.content`, and the settings."""
        settings = SearchSettings.parse(options)
        if settings.rerank and settings.score == "cosine":  # influence scales with a row's norm
            settings = replace(settings, score="dot")
        if settings.ignore_style:
            settings = replace(settings, gradient="content", balance_groups=settings.ignore_style)
        settings.check_combinations()
        if settings.gradient == "loss" and self.settings.gradient == "content":
            raise LearnscopeError(f"{self.path} has only content gradients. Remove --gradient.")
        if settings.balance_groups:  # validate the column before any slow work
            transforms.get_group_indices(self.reader, settings.balance_groups)
        uses_content = settings.gradient == "content" and settings.score != "bm25"
        return (self.content if uses_content else self), settings

    def _read_queries(self, queries: QuerySource) -> list[Example]:
        if isinstance(queries, Queries):
            return queries.examples
        is_single_row = isinstance(queries, str | Mapping) or (
            isinstance(queries, tuple) and bool(queries) and isinstance(queries[0], Tensor)
        )
        return self._loader.encoder.read_queries([queries] if is_single_row else queries)

    def _build_scorer(
        self, source: QuerySource, settings: SearchSettings
    ) -> tuple[Queries, Scorer]:
        if settings.score == "bm25":
            examples = self._read_queries(source)
            queries = Queries(examples, torch.zeros(len(examples), 0, 0), "text")
        else:
            queries = self.sketch(source)
        if settings.sum_by:
            queries = queries.sum_by_column(settings.sum_by, settings.key_column)
        if settings.score == "bm25":
            return queries, BM25Scorer(self.reader, queries)
        return queries, GradientScorer(self._build_pipeline(settings, queries), queries, settings)

    def _build_pipeline(
        self, settings: SearchSettings, queries: Queries | None
    ) -> transforms.SketchTransformPipeline:
        query_set = self._read_fitting_set(settings.precondition_queries)
        if query_set is None and queries and settings.precondition in ("queries", "mix"):
            query_set = transforms.FittingSet.from_queries(queries)
        pair_set = self._read_fitting_set(settings.remove_pairs)
        return transforms.build_pipeline(self.reader, settings, query_set, pair_set)

    def _read_fitting_set(self, path: str | None) -> transforms.FittingSet | None:
        if path is None:
            return None
        records = list(self._loader.encoder.query_encoder.read_records(path, strict=False))
        digest = str(compute_record_digest(records))
        return transforms.FittingSet(digest, lambda: self.sketch(records))


@dataclass(frozen=True)
class _StoredRecords:
    """An index's records as a data source that can be iterated more than once."""

    reader: IndexReader

    def __iter__(self) -> Iterator[Any]:
        return self.reader.iter_records()
