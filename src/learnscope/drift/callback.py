"""Measures drift while a Hugging Face or TRL trainer runs."""

from typing import Any, Self, Unpack

from transformers import TrainerCallback

from learnscope.data.readers import DataSource
from learnscope.drift.measure import Baseline
from learnscope.errors import LearnscopeError
from learnscope.models.adapters import clone_with_shared_weights
from learnscope.models.load import ModelSource, load_base, load_model
from learnscope.models.trainer_args import convert_live_args
from learnscope.objectives.recorded import resolve_settings
from learnscope.progress import log
from learnscope.settings.drift import DriftSettings
from learnscope.settings.options import DriftOptions


class DriftCallback(TrainerCallback):
    """Log `drift/data/*` and `drift/keep/*`, and stop training when the KL exceeds a limit.

    Args:
        every: Optimizer steps between measurements. The last step is always measured.
        kl_budget: Stop once the forward KL on `data` exceeds this many nats.
        base: The model to compare with. The default is the trainer's initial model.
        options: The fields of `DriftSettings`. Here `outputs_only` defaults to True.

    Raises:
        LearnscopeError: If an option is invalid, or if training resumes without `base`.
    """

    def __init__(
        self,
        data: DataSource,
        keep: DataSource | None = None,
        *,
        every: int = 50,
        kl_budget: float | None = None,
        base: ModelSource | None = None,
        tokenizer: Any = None,
        **options: Unpack[DriftOptions],
    ) -> None:
        if every < 1:
            raise LearnscopeError(f"`every` must be at least 1, not {every}.")
        self.options: dict[str, Any] = {"outputs_only": True, "top": 0, **options}
        DriftSettings.parse(self.options)
        self.data, self.keep, self.base, self.tokenizer = data, keep, base, tokenizer
        self.every, self.kl_budget = every, kl_budget
        self.history: list[dict[str, float]] = []
        self._trainer: Any = None

    def attach(self, trainer: Any) -> Self:
        """Add this callback to `trainer`, whose loggers then receive the metrics, and return it."""
        trainer.add_callback(self)
        self._trainer = trainer
        return self

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.tokenizer = self.tokenizer or kwargs.get("processing_class")
        source, module = self.base, kwargs["model"]
        if source is None:
            if state.global_step:
                raise LearnscopeError("DriftCallback requires `base=` when training is resumed.")
            source = clone_with_shared_weights(module, copy_trainable=True)
        device = str(next(module.parameters()).device)
        base = load_base(source, [module], tokenizer=self.tokenizer, device=device)
        trainer_args = convert_live_args(args)
        settings, data = resolve_settings(
            DriftSettings, self.options, base, self.data, None, trainer_args
        )
        self.baseline = Baseline(
            base, data, self.keep, settings, True, self.options.get("reference")
        )

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        step = state.global_step
        if step % self.every and step < state.max_steps:
            return
        tuned = load_model(clone_with_shared_weights(kwargs["model"]), tokenizer=self.tokenizer)
        drift = self.baseline.compare_model(tuned)
        metrics = {
            f"drift/{split}/{name}": value
            for split, data_drift in drift.splits.items()
            for name, value in data_drift.get_scalars().items()
        }
        self.history.append({"step": step, **metrics})
        if self._trainer is None:
            state.log_history.append(self.history[-1])
        else:
            should_log = control.should_log  # `log` clears it, which would drop the trainer's entry
            self._trainer.log(metrics)
            control.should_log = should_log
        kl, max_kl = drift.data.forward_kl, self.kl_budget
        if max_kl is not None and (kl is None or kl > max_kl):
            log.warning("Stopping at step %d: the forward KL exceeds kl_budget=%g.", step, max_kl)
            control.should_training_stop = True
