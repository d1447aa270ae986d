"""`learnscope probe`"""

from dataclasses import dataclass
from pathlib import Path

import tyro

import learnscope
from learnscope.cli.output import Command, print_json, print_line, print_report_path, print_tables
from learnscope.settings.probe import ProbeSettings


@dataclass(frozen=True, kw_only=True)
class _Inputs:
    model: tyro.conf.UseAppendAction[tuple[tuple[str, ...], ...]] = ()
    """A masked, causal or encoder-decoder language model. Pass several to compare them."""
    data: str
    """Multiple-choice items to test on."""
    train: str | None = None
    """Training items of the same task, for learning curves."""
    out: Path | None = None
    """The directory for results.json and report.html."""


@dataclass(frozen=True, kw_only=True)
class Probe(Command, ProbeSettings, _Inputs):
    """Test whether a model already knows a task, or how fast it learns it."""

    IS_DISTRIBUTED = True

    def execute(self) -> None:
        from learnscope.probe import report

        models = [name for names in self.model for name in names]
        options = ProbeSettings.extract_options(self)
        result = learnscope.run_probe(models, self.data, self.train, out=self.out, **options)
        if self.json:
            return print_json(result.summary())
        print_tables(report.build_tables(result))
        print_line(result.scoring)
        for probe in result.models:
            for line in report.describe_probe(probe):
                print_line(line)
        return print_report_path(self.out)
