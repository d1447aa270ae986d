"""Arguments that are common to several commands."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro


@dataclass(frozen=True, kw_only=True)
class ComparisonArguments:
    base: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="BASE")]
    """The model before fine-tuning."""
    tuned: Annotated[tyro.conf.Positional[tuple[str, ...]], tyro.conf.arg(metavar="TUNED ...")]
    """The fine-tuned model or adapter. Several checkpoints, in order, form a trajectory."""


@dataclass(frozen=True, kw_only=True)
class DatasetArguments:
    model: str
    """A Hugging Face name (or name@revision), a model directory or a PEFT adapter."""
    data: str
    """The training rows: a file, a saved dataset or a Hub dataset."""
    out: Path
    """The output directory. Rerun the command to resume."""
