"""Builds indexes while a Hugging Face or TRL trainer runs."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, Unpack

from transformers import TrainerCallback

from learnscope import distributed
from learnscope.data.readers import DataSource
from learnscope.errors import LearnscopeError
from learnscope.index.build import write_index
from learnscope.models.adapters import clone_with_shared_weights, is_adapter
from learnscope.models.base import ModelWrapper
from learnscope.models.load import load_model
from learnscope.models.save import save_model
from learnscope.models.trainer_args import convert_live_args
from learnscope.objectives.recorded import resolve_settings
from learnscope.settings.index import IndexSettings
from learnscope.settings.options import IndexOptions
from learnscope.storage.atomic import atomic_path
from learnscope.storage.run_directory import check_output_directory, open_run
from learnscope.train.schedule import fork_seeded_rng


class IndexCallback(TrainerCallback):
    """A trainer callback that writes `out/step-N/index`, and the `model` needed to search it.

    Args:
        data: The rows to index. The default is the trainer's dataset.
        every: Optimizer steps between indexes. One is always built when training ends.
        options: The fields of `IndexSettings`.
    Raises:
        LearnscopeError: An option is invalid, or `out` contains another run's output.
    """

    def __init__(
        self,
        out: str | Path,
        data: DataSource | None = None,
        *,
        every: int | None = None,
        tokenizer: Any = None,
        **options: Unpack[IndexOptions],
    ) -> None:
        if every is not None and every < 1:
            raise LearnscopeError(f"`every` is {every}. It must be at least 1.")
        check_output_directory(out, "index callback")
        self.out, self.data, self.every, self.tokenizer = out, data, every, tokenizer
        IndexSettings.parse(options)
        self.options = options
        self.indexes: list[Path] = []
        self._last_step: int | None = None

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.every and state.global_step % self.every == 0:
            self._build_index(args, state.global_step, kwargs)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step != self._last_step:
            self._build_index(args, state.global_step, kwargs)

    def _build_index(self, args: Any, step: int, kwargs: dict[str, Any]) -> None:
        tokenizer = self.tokenizer or kwargs.get("processing_class")
        model = load_model(clone_with_shared_weights(kwargs["model"]), tokenizer=tokenizer)
        data = kwargs["train_dataloader"].dataset if self.data is None else self.data
        settings, data = resolve_settings(
            IndexSettings, self.options, model, data, self.out, convert_live_args(args)
        )
        initial_name = (
            None if is_adapter(model.module) else getattr(model.module, "name_or_path", None)
        )
        reference = self.options.get("reference") or initial_name or None
        # Every rank calls this, so the ranks can divide the rows.
        with (
            distributed.across_ranks(),
            open_run(self.out, "index callback") as run,
            fork_seeded_rng(step),
        ):
            run.write_record(asdict(settings), {})
            directory = run.path / f"step-{step:08d}"
            distributed.run_on_rank_zero(_save_or_verify_model)(model, directory / "model")
            model.source_name = str((directory / "model").resolve())
            write_index(model, data, directory / "index", settings, reference)
        self._last_step = step
        self.indexes.append(directory / "index")


def _save_or_verify_model(model: ModelWrapper, directory: Path) -> None:
    if not directory.exists():
        with atomic_path(directory) as partial:
            save_model(model, partial)
    elif load_model(directory, device="cpu").compute_fingerprint() != model.compute_fingerprint():
        raise LearnscopeError(f"{directory} is from another run. Pass another `out`.")
