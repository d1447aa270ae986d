"""`learnscope score`, `learnscope select` and `learnscope validate`"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

import learnscope
from learnscope.cli.index import print_search
from learnscope.cli.inputs import DatasetArguments
from learnscope.cli.output import Command, print_json, print_line, print_report_path, print_tables
from learnscope.settings.score import ScoreSettings, SelectSettings, ValidateSettings


@dataclass(frozen=True, kw_only=True)
class _ScoreArguments(DatasetArguments):
    queries: str
    """The rows whose losses to attribute, in any format and schema that --data accepts."""
    checkpoints: tuple[str, ...] = ()
    """The models that `tracin` sums over, or that `trak` averages."""


@dataclass(frozen=True, kw_only=True)
class Score(Command, ScoreSettings, _ScoreArguments):
    """Score every training row's influence on every query, exactly."""

    IS_DISTRIBUTED = True

    def execute(self) -> None:
        options = self.get_passed_options(ScoreSettings)
        options["checkpoints"] = self.checkpoints
        scores = learnscope.score_rows(self.model, self.data, self.queries, out=self.out, **options)
        if self.json:
            return print_json(scores.summary())
        print_search(scores.best)
        return print_line(f"All scores, queries by rows: {self.out / 'scores.npy'}")


@dataclass(frozen=True, kw_only=True)
class _SelectArguments:
    scores: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="SCORES")]
    """A directory written by `learnscope score`, or a .npy file of queries by rows."""
    out: Path
    """The output file, in the format of the scored rows."""
    data: str | None = None
    """The scored rows, if SCORES does not record their path or they have moved."""


@dataclass(frozen=True, kw_only=True)
class Select(Command, SelectSettings, _SelectArguments):
    """Write the rows with the highest scores, or all the others."""

    def execute(self) -> None:
        options = SelectSettings.extract_options(self)
        rows = learnscope.select_rows(self.scores, self.out, data=self.data, **options)
        if self.json:
            return print_json({"selected": rows, "out": self.out})
        return print_line(f"Wrote {'all but ' * self.drop}{len(rows):,} rows to {self.out}.")


@dataclass(frozen=True, kw_only=True)
class _ValidateArguments:
    scores: Annotated[tyro.conf.Positional[tuple[Path, ...]], tyro.conf.arg(metavar="SCORES ...")]
    """Directories written by `learnscope score`, or .npy files of queries by rows."""
    run: Path
    """The output directory of `finetune`, or of a transformers or TRL trainer, to retrain."""
    out: Path
    """The output directory. It caches every retrain, for this and later runs."""
    queries: str | None = None
    """The queries' file, if no directory in SCORES records its path."""
    data: str | None = None
    """The run's rows, if they have moved separately from the run."""
    base: str | None = None
    """The run's base model, if it has moved separately from the run."""
    replay: str | None = None
    """The run's --replay file, if it has moved separately from the run."""


@dataclass(frozen=True, kw_only=True)
class Validate(Command, ValidateSettings, _ValidateArguments):
    """Validate scores by retraining on subsets of the rows."""

    IS_DISTRIBUTED = True

    def execute(self) -> None:
        options = ValidateSettings.extract_options(self)
        options |= {name: getattr(self, name) for name in ("queries", "data", "base", "replay")}
        result = learnscope.validate_scores(self.scores, self.run, self.out, **options)
        if self.json:
            return print_json(result)
        print_tables([result.build_table()])
        return print_report_path(self.out)
