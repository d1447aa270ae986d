"""`learnscope study ...`"""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from learnscope.cli.output import Command, print_json, print_report_path, print_tables
from learnscope.settings import studies


@dataclass(frozen=True, kw_only=True)
class Study(Command):
    name: ClassVar[str]

    out: Path
    """The output directory. Repeating the command reuses finished stages."""
    quick: bool = False
    """Use reduced settings, which take a few minutes."""
    config: Path | None = None
    """A YAML file of the options below. Flags override it."""
    show: bool = False
    """Only print the tables of the finished run in --out."""

    def execute(self) -> None:
        from learnscope.studies.runner import SETTINGS_CLASSES, read_study, run_study

        if self.show:
            result = read_study(self.name, self.out)
        else:
            options = self.get_passed_options(SETTINGS_CLASSES[self.name])
            result = run_study(self.name, self.out, quick=self.quick, config=self.config, **options)
        if self.json:
            return print_json(result.results)
        print_tables(result.tables)
        return print_report_path(result.path)


@dataclass(frozen=True, kw_only=True)
class Style(studies.StyleSettings, Study):
    """Does gradient search match content or style, and which method corrects it?"""

    name = "style"


@dataclass(frozen=True, kw_only=True)
class Razor(studies.RazorSettings, Study):
    """Does KL from the base model predict forgetting, and does RL keep it small?"""

    name = "razor"
    IS_DISTRIBUTED = True


@dataclass(frozen=True, kw_only=True)
class Olmpics(studies.OlmpicsSettings, Study):
    """What did language models know before fine-tuning?"""

    name = "olmpics"


@dataclass(frozen=True, kw_only=True)
class Calculator(studies.CalculatorSettings, Study):
    """Which solution format lets a small transformer generalize to more draws?"""

    name = "calculator"


STUDIES = {study.name: study for study in (Style, Razor, Olmpics, Calculator)}
