"""Runs any study: resolves its settings, locks its directory, and writes its report."""

import importlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from learnscope.errors import LearnscopeError
from learnscope.report.page import write_report
from learnscope.report.sections import Section, Table
from learnscope.settings import studies
from learnscope.settings.base import read_yaml
from learnscope.storage.atomic import read_json
from learnscope.storage.run_directory import open_run, read_run_record

SETTINGS_CLASSES: dict[str, Any] = {
    "style": studies.StyleSettings,
    "razor": studies.RazorSettings,
    "olmpics": studies.OlmpicsSettings,
    "calculator": studies.CalculatorSettings,
}


@dataclass(frozen=True)
class StudyReport:
    """The return value of a study module's `run` function."""

    title: str
    results: dict[str, Any]
    sections: Sequence[Section]
    inputs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class StudyResult:
    path: Path
    results: dict[str, Any]
    """The content of `results.json`."""

    @property
    def tables(self) -> list[Table]:
        return [Table(**table) for table in self.results["tables"]]


def run_study(
    name: str,
    out: str | Path,
    *,
    quick: bool = False,
    config: str | Path | None = None,
    **options: Any,
) -> StudyResult:
    """Run a study and write its report to `out`. Repeating the call reuses finished stages.

    Args:
        name: `style`, `razor`, `olmpics` or `calculator`.
        quick: Use the study's reduced settings.
        config: A YAML file of options, which override `quick`.
        options: The fields of the study's settings, which override `config`.

    Returns:
        The output directory and the content of its `results.json`.

    Raises:
        LearnscopeError: If `name` or an option is invalid, or `out` contains another run.
    """
    if (settings_class := SETTINGS_CLASSES.get(name)) is None:
        names = ", ".join(SETTINGS_CLASSES)
        raise LearnscopeError(f"There is no study `{name}`. Choose from: {names}.")
    options = (read_yaml(config) if config else {}) | options
    settings = settings_class.parse((settings_class.QUICK if quick else {}) | options)
    with open_run(out, f"study {name}", asdict(settings), {}) as run:
        report = importlib.import_module(f"learnscope.studies.{name}.study").execute_study(
            settings, run
        )
        run.write_record(asdict(settings), report.inputs)
        tables = [table for section in report.sections for table in section.tables]
        write_report(run, report.results | {"tables": tables}, report.title, report.sections)
    return read_study(name, out)


def read_study(name: str, out: str | Path) -> StudyResult:
    path = Path(out).expanduser()
    if not (path / "results.json").exists() or read_run_record(path)["command"] != f"study {name}":
        raise LearnscopeError(f"{path} contains no finished `{name}` study.")
    return StudyResult(path, read_json(path / "results.json"))
