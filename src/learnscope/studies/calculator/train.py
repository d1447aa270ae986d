"""Trains the character model on a budget of characters, resuming from its last checkpoint."""

import random
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from learnscope.data.batching import Batch, Batcher, pad_ids
from learnscope.data.examples import IGNORE_INDEX, Example, Segment
from learnscope.models.load import choose_device
from learnscope.models.precision import FP32, apply_precision
from learnscope.progress import show_progress
from learnscope.settings.calculator import TrainSettings
from learnscope.storage.atomic import atomic_path, read_json, write_json, write_json_lines
from learnscope.storage.run_directory import open_run
from learnscope.studies.calculator.examples import Spans, generate_examples
from learnscope.studies.calculator.network import END, PAD, START, Network, encode_text
from learnscope.studies.calculator.solver import MODEL_FORMAT, SETTINGS_FILE, WEIGHTS_FILE
from learnscope.train.schedule import TrainingSchedule, apply_gradients, fork_seeded_rng

_STEP_CHARACTERS, _CHECKPOINT_STEPS = 4096, 250
_CHECKPOINT_FILE = "checkpoint.safetensors"
_MUON_LR, _ADAM_LR = 0.015, 0.01


def train_calculator(out: str | Path, **options: Any) -> dict[str, Any]:
    """Train into the directory `out`, or resume. `options` are the fields of `TrainSettings`."""
    settings = TrainSettings.parse(options)
    config, patterns = asdict(settings), (_CHECKPOINT_FILE, WEIGHTS_FILE, "results.json")
    with open_run(
        out, "calculator train", config, {}, resumes_from=patterns, fixed_settings=settings
    ) as run:
        if (run.path / "results.json").exists():
            return read_json(run.path / "results.json")
        trainer = _Trainer(settings)
        trainer.train(run.path / _CHECKPOINT_FILE)
        metrics = ({"step": step, "loss": loss} for step, loss in enumerate(trainer.losses))
        write_json_lines(run.path / "metrics.jsonl", metrics)
        write_json(run.path / SETTINGS_FILE, {"format": MODEL_FORMAT, "settings": settings})
        with atomic_path(run.path / WEIGHTS_FILE) as partial:
            save_file(trainer.network.state_dict(), partial)
        results = {
            "steps": trainer.schedule.step_count,
            "parameters": sum(parameter.numel() for parameter in trainer.network.parameters()),
            "final_loss": float(np.mean(trainer.losses[-50:])),
            "seconds": trainer.seconds,
        }
        run.write_results(results)
        (run.path / _CHECKPOINT_FILE).unlink(missing_ok=True)
    return results


class _Trainer:
    """Uses Muon for the blocks' matrices, and AdamW for the other parameters."""

    def __init__(self, settings: TrainSettings) -> None:
        self.settings, self.device = settings, choose_device(settings.device)
        with fork_seeded_rng(settings.seed):
            self.network = Network(settings).to(self.device)
        step_count = max(1, round(settings.budget * 1e6 / _STEP_CHARACTERS))
        self.schedule = TrainingSchedule(step_count, 1, 1, settings.seed, 1.0, "linear", 0.02)
        matrices = [p for n, p in self.network.blocks.named_parameters() if n.endswith("weight")]
        others = [p for p in self.network.parameters() if all(p is not m for m in matrices)]
        self.optimizers = [
            torch.optim.Muon(matrices, _MUON_LR, weight_decay=0.05),
            torch.optim.AdamW(others, _ADAM_LR, (0.9, 0.98), weight_decay=0.0, fused=True),
        ]
        self.batcher = Batcher(1536 if self.device.type == "cpu" else 1 << 16)
        self.losses: list[float] = []
        self.seconds = 0.0

    def train(self, checkpoint_path: Path) -> None:
        if checkpoint_path.exists():
            self._load_state(load_file(checkpoint_path, str(self.device)))
        with apply_precision(FP32, self.network, self.device):
            remaining_steps = range(len(self.losses), self.schedule.step_count)
            for step in show_progress(remaining_steps, "Training"):
                start_time = time.perf_counter()
                self.losses.append(self._run_step(step))
                self.seconds += time.perf_counter() - start_time
                if (step + 1) % _CHECKPOINT_STEPS == 0:
                    with atomic_path(checkpoint_path) as partial:
                        save_file(self._get_state(), partial)

    def _run_step(self, step: int) -> float:
        examples, size = list[Example](), 0
        stream = generate_examples(self.settings, random.Random(f"{self.settings.seed}/{step}"))
        while size < _STEP_CHARACTERS:
            examples.append(Example(len(examples), None, segments=[_encode_example(*next(stream))]))
            size += examples[-1].size
        loss = sum(value for _, value in self.batcher.map(self._accumulate_gradients, examples))
        torch.nn.utils.clip_grad_norm_(self.network.parameters(), len(examples))
        for optimizer, lr in zip(self.optimizers, (_MUON_LR, _ADAM_LR), strict=True):
            apply_gradients(optimizer, lr * self.schedule.get_learning_rate(step))
        return loss / len(examples)

    def _accumulate_gradients(self, batch: Batch) -> float:
        ids = pad_ids([segment.inputs for segment in batch.segments], PAD, self.device)
        targets = pad_ids([s.targets for s in batch.segments], IGNORE_INDEX, self.device)
        is_start = ids == START
        prompt_mask = (is_start.cumsum(1) == 0) | is_start
        total = self.network.compute_losses(ids, targets, prompt_mask).sum()
        total.backward()
        return float(total.detach())

    def _get_state(self) -> dict[str, Tensor]:
        state = {f"network/{name}": value for name, value in self.network.state_dict().items()}
        for optimizer_index, optimizer in enumerate(self.optimizers):
            for index, values in optimizer.state_dict()["state"].items():
                state |= {f"{optimizer_index}/{index}/{name}": v for name, v in values.items()}
        losses = torch.tensor(self.losses, dtype=torch.float64)
        return state | {"losses": losses, "seconds": torch.tensor(self.seconds)}

    def _load_state(self, state: dict[str, Tensor]) -> None:
        self.losses, self.seconds = state.pop("losses").tolist(), float(state.pop("seconds"))
        weights = {name: state.pop(f"network/{name}") for name in self.network.state_dict()}
        self.network.load_state_dict(weights)
        for key, value in state.items():
            optimizer_index, index, name = key.split("/")
            optimizer = self.optimizers[int(optimizer_index)]
            optimizer.state[optimizer.param_groups[0]["params"][int(index)]][name] = value.clone()


def _encode_example(prompt: str, spans: Spans) -> Segment:
    ids = [*encode_text(prompt), START]
    labels = [IGNORE_INDEX] * len(ids)
    for text, is_unscored in spans:
        ids += encode_text(text)
        labels += [IGNORE_INDEX] * len(text) if is_unscored else encode_text(text)
    return Segment(np.array(ids), len(ids), targets=np.array([*labels[1:], END]))
