"""`learnscope finetune`"""

from dataclasses import dataclass

import learnscope
from learnscope.cli.inputs import DatasetArguments
from learnscope.cli.output import Command, print_json, print_line, print_table
from learnscope.settings.train import FinetuneSettings


@dataclass(frozen=True, kw_only=True)
class Finetune(Command, FinetuneSettings, DatasetArguments):
    """Fine-tune a model, in a run that resumes and replays exactly."""

    def execute(self) -> None:
        options = self.get_passed_options(FinetuneSettings)
        result = learnscope.finetune(self.model, self.data, self.out, **options)
        if self.json:
            return print_json(result.summary())
        losses = enumerate(result.epoch_losses, 1)
        print_table(("Epoch", "Training loss"), [(epoch, f"{loss:.4f}") for epoch, loss in losses])
        return print_line(f"{result.steps} steps in {result.precision}. Model: {result.path}")
