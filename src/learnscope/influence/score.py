"""`learnscope score`: every row's influence on every query, without an index."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from learnscope.data.digests import compute_rows_digest
from learnscope.data.examples import Example, SkippedRow, filter_usable_rows, list_skipped_rows
from learnscope.data.readers import DataSource, get_source_name
from learnscope.errors import LearnscopeError
from learnscope.gradients.verification import report_uncovered
from learnscope.influence.context import ScoringContext
from learnscope.influence.methods import METHODS
from learnscope.influence.ranking import list_top_rows
from learnscope.influence.results import Match, QueryResult, SearchResult
from learnscope.models.load import ModelSource, load_model
from learnscope.models.task import Task
from learnscope.objectives.encoding import RowEncoder
from learnscope.objectives.recorded import resolve_settings
from learnscope.report.page import render_page
from learnscope.settings.options import ScoreOptions
from learnscope.settings.score import ScoreSettings
from learnscope.storage.run_directory import RUN_FILE, check_output_directory, open_run
from learnscope.storage.tensors import compute_array_digest
from learnscope.train.spec import is_finetune_directory

SCORES_FILE = "scores.npy"
_METHODS_BY_OPTION = {
    "steps": ("ekfac-cg",),
    "factors": ("ekfac", "ekfac-cg"),
    "damping": ("ekfac", "ekfac-cg", "trak"),
    "projection_dim": ("trak",),
    "checkpoints": ("tracin", "trak"),
    "run": ("tracin", "unrolled"),
    "modules": ("ekfac", "ekfac-cg", "tracin", "trak", "dot", "cosine"),
    "exclude_modules": ("ekfac", "ekfac-cg", "tracin", "trak", "dot", "cosine"),
}


@dataclass(frozen=True)
class Scores:
    values: np.ndarray
    """`[queries, rows]`, positive where training on the row decreases the query's loss.
    A query or row that cannot be scored has zeros."""
    best: SearchResult
    """Each query's `top` rows."""
    skipped: list[SkippedRow]
    inputs: dict[str, str]
    """Hashes of the model, the rows and the queries."""
    uncovered: list[str]
    """The parameters of the model, or of its adapter, that do not contribute to the scores."""

    def summary(self) -> dict[str, Any]:
        return {
            "method": self.best.score,
            "shape": self.values.shape,
            "checksum": compute_array_digest(self.values),
            "queries": self.best.queries,
            "skipped": self.skipped,
            "uncovered": self.uncovered,
        }


def score_rows(
    model: ModelSource,
    data: DataSource,
    queries: DataSource,
    *,
    out: str | Path | None = None,
    checkpoints: Sequence[ModelSource] = (),
    base: ModelSource | None = None,
    tokenizer: Any = None,
    task: Task | None = None,
    **options: Unpack[ScoreOptions],
) -> Scores:
    """Estimate how much each row of `data` decreased each query's loss under `model`.

    Args:
        out: A directory for `scores.npy`, a report, and the cache that a repeated call resumes.
        checkpoints: The models that `tracin` sums over, or that `trak` averages.
        base: For `unrolled`, the in-memory model that the run started from.
            It is also the default `reference`.
        options: The fields of `ScoreSettings`, which are the command's flags.
    Returns:
        The score matrix and each query's top rows.
    Raises:
        LearnscopeError: `method` does not use an option, no row or query is usable, or `out`
            was written with other inputs.
    """
    settings = ScoreSettings.parse(options)
    _reject_unused_options(settings, checkpoints)
    check_output_directory(out, "score")
    wrapper = load_model(model, tokenizer=tokenizer, task=task, device=settings.device)
    stored_run = out if out and (Path(out).expanduser() / RUN_FILE).exists() else settings.factors
    settings, data = resolve_settings(ScoreSettings, options, wrapper, data, stored_run)
    encoder, data_name = (
        RowEncoder(wrapper, settings, options.get("reference") or base),
        get_source_name(data),
    )
    examples, data_digest = encoder.read_examples(data)
    fitted_digest = "".join([data_digest, *encoder.get_reference_inputs().values()])
    all_queries, fingerprint = encoder.read_queries(queries), encoder.compute_fingerprint()
    query_digest = compute_examples_digest(all_queries)
    inputs = {"model weights": fingerprint, "data": data_digest, "queries": query_digest}
    inputs |= encoder.get_reference_inputs()
    usable_rows = filter_usable_rows(examples, data_name)
    checkpoint_paths = [str(c) for c in checkpoints if isinstance(c, str | Path)]
    sources = {"model": wrapper.source_name, "data": data_name, "queries": get_source_name(queries)}
    config = {**sources, **asdict(settings), "checkpoints": checkpoint_paths}
    training_run = settings.run or (model if is_finetune_directory(model) else None)
    with open_run(
        out, "score", config, inputs, resumes_from=("parts", SCORES_FILE), fixed_settings=settings
    ) as run:
        context = ScoringContext(
            encoder,
            usable_rows,
            [query for query in all_queries if query.segments],
            settings,
            run.open_cache("parts"),
            run.open_cache("fits"),
            fingerprint,
            fitted_digest,
            [example.record for example in examples],
            checkpoints,
            Path(str(training_run)).expanduser() if training_run else None,
            base,
        )
        scores, uncovered = METHODS[settings.method](context), []
        if settings.method not in ("bm25", "unrolled"):
            uncovered = report_uncovered(wrapper, context.gradients.capture.layers)
        row_indices = np.array([example.row for example in usable_rows])
        values = np.zeros((len(all_queries), len(examples)), np.float32)
        values[np.ix_([query.row for query in context.queries], row_indices)] = scores.numpy()
        results = []
        for query, row_scores in zip(all_queries, values, strict=True):
            rows = list_top_rows(row_scores, row_indices, settings.top) if query.segments else []
            matches = [
                Match(
                    row,
                    float(row_scores[row]),
                    examples[row].text,
                    examples[row].record if wrapper.kind == "image" else None,
                )
                for row in rows
            ]
            results.append(QueryResult(query.text or f"Query {query.row}", matches, query.problem))
        best = SearchResult(results, settings.method)
        result = Scores(values, best, list_skipped_rows(examples), inputs, uncovered)
        if run.is_persistent:
            run.write_array(SCORES_FILE, values)
            run.write_results(result.summary(), render_page("search", result=best))
    return result


def compute_examples_digest(examples: Sequence[Example]) -> str:
    return compute_rows_digest(example.record for example in examples)


def _reject_unused_options(settings: ScoreSettings, checkpoints: Sequence[ModelSource]) -> None:
    values = vars(settings) | {"checkpoints": tuple(checkpoints)}
    for name, methods in _METHODS_BY_OPTION.items():
        if values[name] != getattr(ScoreSettings, name, ()) and settings.method not in methods:
            raise LearnscopeError(
                f"--{name.replace('_', '-')} is for {', '.join(methods)}; not {settings.method}."
            )
