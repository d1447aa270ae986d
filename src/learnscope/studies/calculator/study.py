"""Trains every format on a small budget, and the best format on the full budget."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from joblib import Parallel, cpu_count, delayed
from pydantic import TypeAdapter

from learnscope.report import figures
from learnscope.report.sections import Section, Table
from learnscope.settings.studies import CalculatorSettings
from learnscope.stats import Estimate
from learnscope.storage.atomic import read_json, write_json
from learnscope.storage.run_directory import RunDirectory
from learnscope.storage.stages import compute_files_digest, run_stage
from learnscope.studies.calculator.evaluate import Evaluation, evaluate_test_sets, generate_test_set
from learnscope.studies.calculator.solver import Solver
from learnscope.studies.calculator.train import train_calculator
from learnscope.studies.runner import StudyReport

DRAWS = range(2, 11)
_BEST_FORMAT = "pointer-tree"
_ERROR_CATEGORIES = ("miscount", "miscopy", "missing factor", "arithmetic", "unfinished")


@dataclass(frozen=True)
class _Scores:
    by_draws: dict[int, Evaluation]
    everyday: Evaluation
    mistakes: dict[str, int]


def execute_study(settings: CalculatorSettings, run_directory: RunDirectory) -> StudyReport:
    defaults: dict[str, Any] = {"budget": settings.budget, "seed": 0}
    short_runs: dict[str, Any] = {name: defaults | {"format": name} for name in settings.formats}
    short_runs |= {f"{_BEST_FORMAT}-no-{n}": defaults | {n: False} for n in settings.ablations}
    full_runs = {
        f"{_BEST_FORMAT}-seed-{seed}": {"budget": settings.full_budget, "seed": seed}
        for seed in settings.seeds
    }
    tasks = [
        delayed(_train_and_score)(run_directory.path, name, options, count)
        for runs, count in ((full_runs, settings.full_questions), (short_runs, settings.questions))
        for name, options in runs.items()
    ]
    parallel = Parallel(max(1, min(settings.workers or cpu_count(), len(tasks))), batch_size=1)
    scores = dict(zip([*full_runs, *short_runs], parallel(tasks), strict=True))
    groups = (
        (short_runs, "formats", f"Each after {settings.budget:g} million characters"),
        (full_runs, "winner", f"The tree with a copy head, after {settings.full_budget:g} million"),
    )
    sections = [
        _build_section(name, title, {label: scores[label] for label in runs})
        for runs, name, title in groups
        if runs
    ]
    return StudyReport("A transformer with a calculator", {"runs": scores}, sections)


def _train_and_score(root: Path, name: str, options: dict[str, Any], count: int) -> _Scores:
    def write_scores(output_directory: Path) -> None:
        test_sets = [generate_test_set(draws, count) for draws in DRAWS]
        test_sets.append(generate_test_set(4, count, everyday=True))
        (*by_draws, everyday), error_counts = evaluate_test_sets(Solver(directory), test_sets)
        scores = _Scores(dict(zip(DRAWS, by_draws, strict=True)), everyday, dict(error_counts))
        write_json(output_directory / "scores.json", scores)

    directory = root / f"{name}-{options['budget']:g}M"
    train_calculator(directory, **options)
    key = [compute_files_digest(directory, "model.*"), count]
    path = run_stage(directory / "scores", key, write_scores) / "scores.json"
    return TypeAdapter(_Scores).validate_python(read_json(path))


def _build_section(name: str, title: str, runs: dict[str, _Scores]) -> Section:
    def plot_accuracy(left: Any, right: Any) -> None:
        for label, scores in runs.items():
            style, evaluations = "--" if "-no-" in label else "-", scores.by_draws.values()
            nontrivial = [e.without_0_and_1 or Estimate(0.0) for e in evaluations]
            figures.plot_band(left, DRAWS, [e.estimate for e in evaluations], label, style)
            figures.plot_band(right, DRAWS, nontrivial, label, style)
        for axes, heading in ((left, "All questions"), (right, "Without answers 0 and 1")):
            axes.axvspan(DRAWS[0], 4, color="0.93", zorder=0)
            axes.set(title=heading, xlabel="Draws (shaded: trained on)", ylabel="Accuracy")
        right.legend(loc="center left", bbox_to_anchor=(1, 0.5))

    accuracies, errors = [], []
    for label, scores in runs.items():
        evaluations = (*scores.by_draws.values(), scores.everyday)
        accuracies.append((label, *(f"{evaluation.accuracy:.1%}" for evaluation in evaluations)))
        errors.append((label, *(scores.mistakes.get(kind, 0) for kind in _ERROR_CATEGORIES)))
    header = ("Run", *map(str, DRAWS), "Everyday wording")
    tables = [
        Table(f"{title}: accuracy by draws", header, accuracies),
        Table(f"{title}: first wrong step", ("Run", *_ERROR_CATEGORIES), errors),
    ]
    count = next(iter(runs.values())).everyday.questions
    text = f"{count} generated questions for each number of draws, with 95% intervals."
    figure = figures.render_figure(name, tables[0].title, plot_accuracy, (1, 2), (10, 3.6))
    return Section(title, text, tables, [figure])
