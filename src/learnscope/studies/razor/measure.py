"""The metrics of one checkpoint, computed with `learnscope.drift`."""

from typing import Any

import torch
from torch import nn

from learnscope.drift.measure import Baseline
from learnscope.drift.similarity import Representation, compute_cknna
from learnscope.models.load import load_model
from learnscope.models.precision import FP32, apply_precision
from learnscope.settings.drift import DriftSettings
from learnscope.settings.studies import RazorSettings
from learnscope.studies.razor.tasks import TASKS, LabelSetTask, load_task_data

PROBES = ("old", "new", "both")
_OUTPUT_METRICS = ("forward_kl", "reverse_kl", "total_variation", "distribution_l2")
_TASK_METRICS = (*_OUTPUT_METRICS, "activation_l1", "activation_l2", "fisher_l2")


class CheckpointEvaluator:
    def __init__(self, base: nn.Module, settings: RazorSettings) -> None:
        self.device = next(base.parameters()).device
        self.is_correct, self.probe_inputs, test_rows = {}, {}, {}
        for task in TASKS:
            inputs, is_correct = (x[: settings.test_images] for x in load_task_data(task, False))
            test_rows[task] = list(zip(inputs, is_correct, strict=True))
            self.is_correct[task] = is_correct
            self.probe_inputs[task] = inputs[: settings.probe_images].to(self.device)
        model = load_model(base, task=LabelSetTask())
        drift_settings = DriftSettings(similarity=False, top=0, batch_tokens=16000)
        self.baseline = Baseline(model, test_rows["new"], test_rows["old"], drift_settings)
        self.base_features = self._compute_features(base) if settings.trajectories else {}

    def compute_metrics(self, module: nn.Module) -> dict[str, Any]:
        drift = self.baseline.compare_model(load_model(module, task=LabelSetTask()))
        assert drift.weights is not None
        metrics: dict = {"weight_l1": drift.weights.l1, "spectral": drift.weights.spectral_norm}
        for task, task_drift in zip(TASKS, drift.splits.values(), strict=True):
            metrics |= {f"{name}_{task}": getattr(task_drift, name) for name in _TASK_METRICS}
            for model, prefix in (("base", "base_"), ("tuned", "")):
                predictions = torch.from_numpy(task_drift.per_prediction[f"{model}_top"])
                outcomes = self.is_correct[task].gather(1, predictions[:, None])
                metrics[f"{prefix}accuracy_{task}"] = float(outcomes.float().mean())
        metrics["forgetting"] = metrics["base_accuracy_old"] - metrics["accuracy_old"]
        if self.base_features:
            for probe, features in self._compute_features(module).items():
                metrics[f"cknna_{probe}"] = compute_cknna(self.base_features[probe], features)
        return metrics

    def _compute_features(self, module: Any) -> dict[str, Representation]:
        with torch.no_grad(), apply_precision(FP32, module, self.device):
            hidden = {task: module[:-1](images) for task, images in self.probe_inputs.items()}
        hidden["both"] = torch.cat([features[: len(features) // 2] for features in hidden.values()])
        return {probe: Representation(hidden[probe], k=10) for probe in PROBES}
