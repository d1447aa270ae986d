"""`learnscope demo`"""

from dataclasses import dataclass
from pathlib import Path

from learnscope.cli.audit import print_audit
from learnscope.cli.output import Command, print_json


@dataclass(frozen=True, kw_only=True)
class Demo(Command):
    """Fine-tune a small model on data with a few bad rows, then audit it and find them."""

    out: Path = Path("out/demo")
    """The output directory for the data, the models and the report."""

    def execute(self) -> None:
        from learnscope.studies.demo import run_demo

        audit = run_demo(self.out)
        return print_json(audit) if self.json else print_audit(audit, self.out)
