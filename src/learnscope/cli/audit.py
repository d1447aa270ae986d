"""`learnscope audit`"""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import learnscope
from learnscope.cli.inputs import ComparisonArguments
from learnscope.cli.output import (
    Command,
    format_terminal_text,
    print_json,
    print_line,
    print_report_path,
    print_table,
)
from learnscope.settings.audit import AuditSettings

if TYPE_CHECKING:
    from learnscope.audit.results import Audit as AuditResult

_MAX_PRINTED_SUSPECTS = 25


@dataclass(frozen=True, kw_only=True)
class _AuditArguments(ComparisonArguments):
    data: str
    """The fine-tuning rows."""
    out: Path
    """The output directory. Rerun the command to resume, or to add --verify or --probe."""
    keep: str | None = None
    """Rows on which the loss should not increase. The default is text sampled from BASE."""
    probe: str | None = None
    """Multiple-choice items to evaluate both models on."""


@dataclass(frozen=True, kw_only=True)
class Audit(Command, AuditSettings, _AuditArguments):
    """Find a fine-tune's regressions, and attribute them to training rows."""

    def execute(self) -> None:
        options = self.get_passed_options(AuditSettings)
        audit = learnscope.run_audit(
            self.base, self.tuned, self.data, self.keep, out=self.out, probe=self.probe, **options
        )
        return print_json(audit) if self.json else print_audit(audit, self.out)


def print_audit(audit: "AuditResult", out: Path) -> None:
    for sentence in audit.verdict:
        print_line(sentence)
    if regressions := [
        (r.row, f"{r.base_loss:.3g}", f"{r.tuned_loss:.3g}", format_terminal_text(r.text, 100))
        for r in audit.regressions
    ]:
        print_table(("Keep row", "Base loss", "Tuned loss", "Text"), regressions)
    if suspects := audit.suspects[:_MAX_PRINTED_SUSPECTS]:
        rows = [
            (s.row, f"{s.score:.3f}", s.reason, format_terminal_text(s.text, 100)) for s in suspects
        ]
        print_table(("Suspect", "Score", "Reason", "Text"), rows)
    if audit.cleaned:
        print_line(f"Training data without the suspects: {audit.cleaned}")
    print_report_path(out)
