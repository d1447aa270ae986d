"""Fine-tunes the base model at many learning rates, and stores each finished run in a file."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import lru_cache, partial
from itertools import batched, product
from pathlib import Path

import numpy as np
import torch
from joblib import Parallel, cpu_count, delayed
from safetensors.torch import load_model

from learnscope import distributed
from learnscope.models.load import choose_device
from learnscope.models.precision import PRECISIONS, list_fast_precisions
from learnscope.progress import show_progress
from learnscope.settings.studies import RazorMethod, RazorSettings
from learnscope.settings.train import Schedule
from learnscope.storage.atomic import write_json
from learnscope.studies.razor.losses import GRPO_GROUP_SIZE, compute_method_losses
from learnscope.studies.razor.measure import CheckpointEvaluator
from learnscope.studies.razor.stacked import StackedRuns
from learnscope.studies.razor.tasks import BATCH_SIZE, WARMUP, build_network, load_task_data
from learnscope.train.schedule import TrainingSchedule

_CHECKPOINTS_PER_EPOCH = 4


@dataclass(frozen=True)
class RunConfig:
    """The field names are keys of the run's JSON file."""

    method: RazorMethod
    schedule: Schedule
    epochs: int
    lr: float

    @property
    def name(self) -> str:
        return f"{self.method}-{self.schedule}-{self.epochs}-{self.lr:.6g}"


def list_run_configs(settings: RazorSettings) -> list[RunConfig]:
    rates = settings.lrs or np.geomspace(3e-6, 1e-3, settings.lr_count).tolist()
    grid = product(settings.methods, settings.schedules, settings.epochs, rates)
    return list(dict.fromkeys(RunConfig(*values) for values in grid))


def run_sweep(
    configs: Sequence[RunConfig], base_path: Path, directory: Path, settings: RazorSettings
) -> Iterator[RunConfig]:
    """Train the runs that have no file in `directory`, yielding each when it is finished."""
    groups: dict[tuple, list[RunConfig]] = {}
    for config in configs:
        if not (directory / f"{config.name}.json").exists():
            groups.setdefault((config.method, config.schedule, config.epochs), []).append(config)
    is_cpu = choose_device(settings.device).type == "cpu"
    stack_size = 1 if is_cpu else 64  # the weights and moments of two runs exceed a CPU's cache
    stacks = [stack for group in groups.values() for stack in batched(group, stack_size)]
    distributed.barrier()  # so that all ranks see the same missing runs
    stacks = list(distributed.get_local_items(stacks))
    # The steps are too small for several threads, so each core gets a process.
    core_count = cpu_count() if is_cpu and distributed.get_world_size() == 1 else 1
    worker_count = max(1, min(settings.workers or core_count, len(stacks)))
    key = base_path, base_path.stat().st_mtime_ns, settings
    calls = (delayed(_train_stack)(stack, directory, key) for stack in stacks)
    with distributed.run_locally(), show_progress(None, "Runs", total=sum(map(len, stacks))) as bar:
        for stack in Parallel(worker_count, return_as="generator_unordered", batch_size=1)(calls):
            bar.update(len(stack))
            yield from stack
    distributed.barrier()


class _SweepWorker:
    """The base model and data of one process. `mtime_ns` is only part of the cache key."""

    def __init__(self, base_path: Path, mtime_ns: int, settings: RazorSettings) -> None:
        device, self.base = choose_device(settings.device), build_network().requires_grad_(False)
        load_model(self.base, base_path)
        data = load_task_data("new", train=True)
        inputs, self.is_correct = (tensor[: settings.train_images].to(device) for tensor in data)
        self.base_logits = self.base.to(device)(inputs)
        use_bf16 = settings.bf16 and PRECISIONS["bf16"] in list_fast_precisions(device)
        self.inputs, self.seed = inputs.bfloat16() if use_bf16 else inputs, settings.seed
        self.evaluator = CheckpointEvaluator(self.base, settings)


_get_worker = lru_cache(maxsize=1)(_SweepWorker)


def _train_stack(stack: Sequence[RunConfig], directory: Path, key: tuple) -> Sequence[RunConfig]:
    """Train runs that differ only in their learning rate. `key` is the worker's arguments."""
    worker, config = _get_worker(*key), stack[0]
    inputs, device = worker.inputs, worker.inputs.device
    schedule = TrainingSchedule(
        len(inputs), BATCH_SIZE, config.epochs, worker.seed, 1.0, config.schedule, WARMUP
    )
    runs = StackedRuns(worker.base, [run.lr for run in stack], schedule, inputs.dtype)
    step_count, generator = schedule.step_count, torch.Generator().manual_seed(worker.seed)
    uniforms = torch.rand(step_count, BATCH_SIZE, GRPO_GROUP_SIZE, generator=generator).to(device)
    batches = [torch.from_numpy(schedule.get_batch(step)) for step in range(step_count)]
    eval_steps = np.linspace(0, step_count, config.epochs * _CHECKPOINTS_PER_EPOCH + 1).round()
    records: list[dict] = [asdict(run) | {"checkpoints": []} for run in stack]
    for step, rows in enumerate(torch.cat(batches).to(device).split(list(map(len, batches)))):
        batch = worker.is_correct[rows], worker.base_logits[rows], uniforms[step, : len(rows)]
        runs.run_step(step, inputs[rows], partial(compute_method_losses, config.method, *batch))
        if step + 1 in eval_steps:
            progress = {"step": step + 1, "epoch": (step + 1) / schedule.steps_per_epoch}
            for run_index, record in enumerate(records):
                metrics = worker.evaluator.compute_metrics(runs.build_checkpoint(run_index))
                record["checkpoints"].append(progress | metrics)
    for run, record in zip(stack, records, strict=True):
        write_json(directory / f"{run.name}.json", record)
    return stack
