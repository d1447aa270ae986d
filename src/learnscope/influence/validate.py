"""`learnscope validate`: compare scores with the measured effect of retraining without rows."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from learnscope import stats
from learnscope.data.examples import sample_evenly
from learnscope.data.readers import DataSource, get_source_name
from learnscope.errors import LearnscopeError
from learnscope.influence.ranking import list_top_rows
from learnscope.influence.score import compute_examples_digest
from learnscope.influence.stored_scores import ScoreSource, StoredScores, read_scores
from learnscope.models.base import ModelWrapper
from learnscope.models.load import ModelSource, load_base, load_model
from learnscope.models.matching import match_base
from learnscope.models.origin import find_initial_name
from learnscope.models.task import Task
from learnscope.objectives.encoding import RowEncoder
from learnscope.progress import log
from learnscope.report import figures
from learnscope.report.page import write_report
from learnscope.report.sections import Section, Table
from learnscope.settings.base import ReadSettings
from learnscope.settings.options import ValidateOptions
from learnscope.settings.score import ValidateSettings
from learnscope.stats import Estimate
from learnscope.storage.keys import build_settings_key
from learnscope.storage.migrations import describe_difference
from learnscope.storage.relocation import is_missing_path
from learnscope.storage.run_directory import check_output_directory, open_run
from learnscope.train.checkpoints import list_finished_checkpoints
from learnscope.train.retrains import Reproduction, RetrainCache
from learnscope.train.spec import TrainingSpec
from learnscope.train.trainer_run import is_trainer_directory, load_trainer_spec

_RANDOM_REMOVAL_COUNT, _MIN_RETRAINS_FOR_INTERVAL = 5, 10


@dataclass(frozen=True)
class MethodValidation:
    name: str
    lds: Estimate
    """The mean over queries of the rank correlation of predicted and measured losses."""
    query_lds: list[float]
    removal: list[Estimate]
    """For each of `Validation.removed`, the increase in a query's loss without its top rows."""


@dataclass(frozen=True)
class Validation:
    methods: list[MethodValidation]
    retrains: int
    left_out: int
    removed: list[int]
    random_removal: list[Estimate]
    reproduction: Reproduction | None = None
    """For another trainer's run. A `finetune` run is repeated exactly."""

    def build_table(self) -> Table:
        header = ("Scores", "LDS", *(f"Loss increase without top {n:,}" for n in self.removed))
        rows = [
            (method.name, f"{method.lds:.3f}", *(f"{delta:+.3g}" for delta in method.removal))
            for method in self.methods
        ]
        if self.removed:
            rows.append(("random rows", "", *(f"{delta:+.3g}" for delta in self.random_removal)))
        return Table(f"{self.retrains} retrains, each without {self.left_out:,} rows", header, rows)


def validate_scores(
    scores: ScoreSource | Sequence[ScoreSource] | Mapping[str, ScoreSource],
    run: str | Path,
    out: str | Path,
    *,
    queries: DataSource | None = None,
    data: DataSource | None = None,
    base: ModelSource | None = None,
    replay: str | Path | None = None,
    tokenizer: Any = None,
    task: Task | None = None,
    **options: Unpack[ValidateOptions],
) -> Validation:
    """Repeat `run` without some rows, and compare `scores` with the measured losses.

    Args:
        scores: Directories from `score`, `.npy` files or arrays. A mapping names them.
        run: The output directory of `finetune`, or of a transformers or TRL trainer.
        queries: Required if no directory in `scores` records their file.
        data: The run's rows, if they were in memory or have moved. Likewise `base` and `replay`.
        options: The fields of `ValidateSettings`, which are the command's flags.
    Returns:
        The linear datamodeling score (LDS) and the removal effects of each set of scores.
    Raises:
        LearnscopeError: The scores are for other rows or queries, or an input is missing.
    """
    settings = ValidateSettings.parse(options)
    check_output_directory(out, "validate")
    named_scores = _read_named_scores(scores)
    primary = max(named_scores.values(), key=lambda stored: bool(stored.config))
    if is_trainer_run := is_trainer_directory(run):
        model, spec = _load_trainer_run(run, primary, base, data, tokenizer, settings.device)
    else:
        overrides = {"model": base, "data": data, "tokenizer": tokenizer, "task": task}
        spec = TrainingSpec.from_run(run, replay, device=settings.device, **overrides)
        model = spec.load_checkpoint(list_finished_checkpoints(run)[-1])
    queries = primary.resolve_source("queries", queries)
    read_settings = _read_scored_settings(primary.config or spec.config)
    if read_settings.loss_mask == "text" and "loss_mask" not in primary.config:
        read_settings = replace(read_settings, learn_to_stop=False, weight_column=None)
    encoder = RowEncoder(model, read_settings, spec.initial_model)
    all_queries, fingerprint = encoder.read_queries(queries), encoder.compute_fingerprint()
    inputs = spec.inputs | {
        "queries": compute_examples_digest(all_queries),
        "recipe": spec.digest,
        "windows": build_settings_key(ReadSettings, encoder.settings),
    }
    for name, stored in named_scores.items():
        for key in ("data", "queries"):
            if stored.inputs.get(key, inputs[key]) != inputs[key]:
                raise LearnscopeError(f"`{name}` was scored on other {key} than `validate` uses.")
        if stored.values.shape != (shape := (len(all_queries), len(spec.examples))):
            raise LearnscopeError(
                f"`{name}` has shape {stored.values.shape}, and queries by rows is {shape}."
            )
        if describe_difference(
            "model", stored.inputs.get("model weights", fingerprint), fingerprint
        ):
            log.warning("`%s` was not scored with the final model of --run.", name)
    usable = [query for query in all_queries if query.segments]
    values = {name: s.values[[query.row for query in usable]] for name, s in named_scores.items()}
    config = {"run": get_source_name(run), "scores": list(named_scores), **asdict(settings)}
    with open_run(out, "validate", config, inputs, resumes_from=["retrains"]) as directory:
        retrains = RetrainCache(spec, usable, directory.open_cache("retrains"))
        reproduction = retrains.measure_reproduction(model) if is_trainer_run else None
        result = replace(
            _compare_with_retrains(values, retrains, settings), reproduction=reproduction
        )
        write_report(directory, result, "Scores versus retraining", [_build_section(result)])
    return result


def _read_scored_settings(config: Mapping[str, Any]) -> ReadSettings:
    """Return the settings without a reference that has moved, which the run's base replaces."""
    settings = ReadSettings.from_config(config)
    return replace(settings, reference=None) if is_missing_path(settings.reference) else settings


def _load_trainer_run(
    run: str | Path,
    scores: StoredScores,
    base: ModelSource | None,
    data: DataSource | None,
    tokenizer: Any,
    device: str | None,
) -> tuple[ModelWrapper, TrainingSpec]:
    """Return the run's model, and the spec that retrains it under the loss of `scores`."""
    given = None if base is None else load_base(base, [run], tokenizer=tokenizer, device=device)
    tuned = load_model(run, tokenizer=tokenizer, device=device, base=given)
    if (base := given or find_initial_name(tuned)) is None:
        raise LearnscopeError(f"{run} does not record its base model. Pass it as --base.")
    initial = match_base(load_base(base, [run], tokenizer=tokenizer, device=device), tuned)
    options = {"device": device}
    if scores.config:
        options |= ReadSettings.extract_options(_read_scored_settings(scores.config))
    return tuned, load_trainer_spec(tuned, initial, scores.resolve_source("data", data), options)


def _read_named_scores(scores: Any) -> dict[str, StoredScores]:
    if isinstance(scores, Mapping):
        named_scores = {str(name): read_scores(source) for name, source in scores.items()}
    else:
        entries = list(map(read_scores, scores if isinstance(scores, list | tuple) else [scores]))
        names = [stored.name for stored in entries]
        named_scores = {
            stored.name if names.count(stored.name) == 1 else f"{stored.name} ({position})": stored
            for position, stored in enumerate(entries, 1)
        }
    if not named_scores:
        raise LearnscopeError("Pass at least one directory or file of scores.")
    return named_scores


def _compare_with_retrains(
    scores: dict[str, np.ndarray], retrains: RetrainCache, settings: ValidateSettings
) -> Validation:
    def sample_subsets(size: int, count: int) -> list[list[int]]:
        return [retrains.sample_rows(size, settings.seed, index) for index in range(count)]

    rows = np.array([example.row for example in retrains.spec.usable_examples])
    subset_size = max(1, round(settings.leave_out * len(rows)))
    subsets = sample_subsets(subset_size, settings.retrains)
    queries = sample_evenly(range(len(retrains.examples)), settings.removal_queries)
    sizes = sorted({max(1, round(f * len(rows))) for f in settings.remove}) if queries else []
    top_rows = {
        (name, size): [list_top_rows(values[query], rows, size) for query in queries]
        for name, values in scores.items()
        for size in sizes
    }
    random_rows = {size: sample_subsets(size, _RANDOM_REMOVAL_COUNT) for size in sizes}
    # Retrain with all rows too, since the run itself may come from another machine.
    baseline: list[list[int]] = [[]] if sizes else []
    retrains.compute_losses(chain(subsets, baseline, *top_rows.values(), *random_rows.values()))
    if not (has_interval := len(subsets) >= _MIN_RETRAINS_FOR_INTERVAL):
        log.warning("%d retrains are too few for a confidence interval of the LDS.", len(subsets))

    def compute_increases(removals: list[list[int]]) -> np.ndarray:
        return (retrains.compute_losses(removals) - retrains.compute_losses(baseline))[:, queries]

    methods, measured = [], retrains.compute_losses(subsets)
    for name, values in scores.items():
        predicted = np.stack([values[:, subset].sum(1, dtype=np.float64) for subset in subsets])
        lds, query_lds = stats.estimate_mean_spearman(predicted, measured)
        lds = lds if has_interval else Estimate(lds.value)
        increases = (compute_increases(top_rows[name, size]).diagonal() for size in sizes)
        methods.append(
            MethodValidation(name, lds, query_lds, list(map(stats.estimate_mean, increases)))
        )
    random_removal = [stats.estimate_mean(compute_increases(random_rows[n]).mean(1)) for n in sizes]
    return Validation(methods, len(subsets), subset_size, sizes, random_removal)


def _build_section(result: Validation) -> Section:
    def plot_panels(lds_axes: Any, *removal_axes: Any) -> None:
        names = [method.name for method in result.methods]
        figures.plot_bars(lds_axes, names, [method.lds for method in result.methods])
        lds_axes.set(xlabel="Linear datamodeling score")
        lds_axes.invert_yaxis()
        for axes in removal_axes:
            for method in result.methods:
                figures.plot_band(axes, result.removed, method.removal, method.name)
            figures.plot_band(axes, result.removed, result.random_removal, "random rows", "--")
            axes.set(xlabel="Rows removed", ylabel="Increase in the query's loss (nats)")
            axes.legend()

    text = (
        "The linear datamodeling score (LDS) is 1 if the scores rank the retrains' losses exactly, "
        "and 0 for random scores. Removing a query's top rows should increase its loss more than "
        "removing random rows. Intervals are 95% confidence intervals."
    )
    text += f" {result.reproduction.describe()}" if result.reproduction else ""
    title, panels = "LDS and the effect of removal", (1, 2 if result.removed else 1)
    figure = figures.render_figure("validation", title, plot_panels, panels, (9, 3.5))
    return Section("Summary", text, [result.build_table()], [figure])
