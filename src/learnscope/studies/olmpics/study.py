"""Probes each model on each task, and stores each finished combination."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from learnscope.data.digests import compute_rows_digest
from learnscope.data.readers import read_records
from learnscope.errors import LearnscopeError
from learnscope.models.base import ModelWrapper
from learnscope.models.load import load_model
from learnscope.probe import report
from learnscope.probe.results import ModelProbe
from learnscope.probe.run import run_probe
from learnscope.progress import log
from learnscope.report import figures
from learnscope.report.sections import RenderedFigure, Section, Table
from learnscope.settings.probe import CurveSettings
from learnscope.settings.studies import OlmpicsSettings
from learnscope.storage.atomic import read_json, write_json
from learnscope.storage.keys import build_settings_key
from learnscope.storage.migrations import resolve_model_directory
from learnscope.storage.run_directory import RunDirectory
from learnscope.storage.stages import run_stage
from learnscope.studies.olmpics.tasks import AGE_WORDINGS, TASKS, generate_age_items, load_task
from learnscope.studies.runner import StudyReport

_MAP_AGES = range(15, 105, 4)


def execute_study(settings: OlmpicsSettings, run_directory: RunDirectory) -> StudyReport:
    names = list(TASKS) if "all" in settings.tasks else list(dict.fromkeys(settings.tasks))
    data = {n: [list(read_records(s, ())) for s in load_task(n, settings.data)] for n in names}
    inputs = {name: compute_rows_digest(splits) for name, splits in data.items()}
    probes: dict[str, list[ModelProbe]] = {name: [] for name in names}
    age_maps, load_errors = {}, {}

    def write_probe(model: ModelWrapper, source: str, name: str, directory: Path) -> None:
        task, (train, dev) = TASKS[name], data[name]
        options: dict[str, Any] = {"arguments": task.arguments, "keywords": task.keywords}
        options |= {"wordings": AGE_WORDINGS if name == "age" else ()}
        result = run_probe(model, dev, train, **options | CurveSettings.extract_options(settings))
        write_json(directory / "probe.json", vars(result.models[0]) | {"model": source})

    for source in settings.models:
        try:
            model = load_model(source, device=settings.device)
        except LearnscopeError as error:
            log.warning("Skipping model %s. %s", source, error)
            load_errors[source] = str(error)
            continue
        inputs[source] = model.compute_fingerprint()
        directory = resolve_model_directory(run_directory.path, Path(source).name, inputs[source])
        for name in names:
            key = [source, inputs[name], build_settings_key(CurveSettings, settings)]
            path = run_stage(directory / name, key, partial(write_probe, model, source, name))
            stored = read_json(path / "probe.json")
            probes[name].append(TypeAdapter(ModelProbe).validate_python(stored))
        if "age" in names:
            path = run_stage(directory / "map", [], partial(_write_age_map, model))
            age_maps[source] = np.array(read_json(path / "map.json"), float)
    if len(load_errors) == len(set(settings.models)):
        raise LearnscopeError(f"Cannot load any of --models. {next(iter(load_errors.values()))}")
    sections = [_build_task_section(name, probes[name]) for name in names]
    if age_maps:
        figure = _render_age_maps(age_maps)
        sections.insert(1, Section("Zero-shot age comparison", figures=[figure]))
    if load_errors:
        table = Table("Not run", ("Model", "Error"), list(load_errors.items()))
        sections.append(Section("Not run", tables=[table]))
    results = {
        name: [{k: v for k, v in vars(probe).items() if k != "items"} for probe in probes[name]]
        for name in names
    }
    return StudyReport("oLMpics", {"tasks": results, "not_run": load_errors}, sections, inputs)


def _write_age_map(model: ModelWrapper, directory: Path) -> None:
    """Write the probability of "younger" for each pair of different ages."""
    items = run_probe(model, generate_age_items(_MAP_AGES)).items
    log_probs = [i.log_probs[i.choices.index("younger")] if i.log_probs else np.nan for i in items]
    grid = np.full((len(_MAP_AGES), len(_MAP_AGES)), np.nan)
    grid[~np.eye(len(grid), dtype=bool)] = np.exp(log_probs)
    write_json(directory / "map.json", grid)


def _build_task_section(name: str, probes: list[ModelProbe]) -> Section:
    title = TASKS[name].title
    curves = report.build_curve_table(f"{title}: accuracy (%) by training size", probes)
    wordings = report.build_wording_table(f"{title}: zero-shot by wording", probes)
    text = " ".join(line for probe in probes for line in report.describe_probe(probe))
    plots = [report.render_curves(f"{name}-{index}", probe) for index, probe in enumerate(probes)]
    return Section(title, text, [curves, wordings] if wordings.rows else [curves], plots)


def _render_age_maps(maps: dict[str, np.ndarray]) -> RenderedFigure:
    def plot_maps(*panels: Any) -> None:
        extent = (_MAP_AGES[0] - 2, _MAP_AGES[-1] + 2) * 2
        for axes, (name, grid) in zip(panels, maps.items(), strict=True):
            image = axes.imshow(grid, origin="lower", extent=extent, vmin=0, vmax=1, cmap="RdBu")
            axes.set(title=Path(name).name, xlabel="Second age")
        panels[0].set_ylabel("First age")
        axes.figure.colorbar(image, ax=panels, label='P("younger")', shrink=0.8)

    description, size = "Correct: blue where the first age is lower", (1.2 + 2.6 * len(maps), 3)
    return figures.render_figure("age-map", description, plot_maps, (1, len(maps)), size)
