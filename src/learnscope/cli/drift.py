"""`learnscope drift`"""

from dataclasses import dataclass
from pathlib import Path

import learnscope
from learnscope.cli.inputs import ComparisonArguments
from learnscope.cli.output import (
    Command,
    print_json,
    print_line,
    print_report_path,
    print_table,
    print_tables,
)
from learnscope.settings.drift import DriftSettings


@dataclass(frozen=True, kw_only=True)
class _DriftArguments(ComparisonArguments):
    data: str
    """Rows of the new task."""
    keep: str | None = None
    """Rows on which the loss should not increase."""
    out: Path | None = None
    """The output directory, for results.json, per-row metrics and report.html."""


@dataclass(frozen=True, kw_only=True)
class Drift(Command, DriftSettings, _DriftArguments):
    """Measure what a fine-tune changed, and what it forgot."""

    IS_DISTRIBUTED = True

    def execute(self) -> None:
        from learnscope.drift.report import build_tables

        options = self.get_passed_options(DriftSettings)
        drift = learnscope.measure_drift(
            self.base, self.tuned, self.data, self.keep, out=self.out, **options
        )
        if self.json:
            return print_json(drift.summary())
        print_tables(build_tables(drift))
        for role, summary in drift.splits.items():
            print_line(f"Most changed rows of {role}")
            rows = [
                (r.row, f"{r.change:.3g}", f"{r.tuned_loss - r.base_loss:+.3g}", r.text[:100])
                for r in summary.most_changed_rows
            ]
            print_table(("Row", "Drift", "Loss change", "Text"), rows)
        for note in drift.notes:
            print_line(note)
        return print_report_path(self.out)
