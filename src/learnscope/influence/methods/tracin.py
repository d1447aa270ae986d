"""TracIn (Pruthi et al., 2020), with each coordinate's step size taken from AdamW's moments."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from learnscope.data.examples import Example
from learnscope.data.readers import read_records
from learnscope.errors import LearnscopeError
from learnscope.gradients.exact import LayerMatrices
from learnscope.influence.context import ScoringContext
from learnscope.models.checksums import OPTIMIZER_FILE
from learnscope.models.load import ModelSource
from learnscope.progress import log
from learnscope.settings.train import FinetuneSettings
from learnscope.storage.run_directory import read_run_record
from learnscope.train.checkpoints import get_checkpoint_step, list_finished_checkpoints
from learnscope.train.schedule import BETAS


def compute_tracin(context: ScoringContext) -> Tensor:
    checkpoints, run = context.checkpoints, context.training_run
    weights, epsilon = [1.0] * len(checkpoints), FinetuneSettings.adam_eps
    if not checkpoints:
        if run is None:
            raise LearnscopeError(
                "`tracin` requires checkpoints. Pass a `learnscope finetune` directory as --model "
                "or --run, or list them with --checkpoints."
            )
        checkpoints = paths = list_finished_checkpoints(run)
        epsilon = FinetuneSettings.from_config(read_run_record(run)["config"]).adam_eps
        learning_rates = [step["lr"] for step in read_records(run / "metrics.jsonl", ())]
        target_count = sum(row.target_count for row in context.rows)
        steps = pairwise([0, *map(get_checkpoint_step, paths)])
        weights = [sum(learning_rates[start:stop]) / target_count for start, stop in steps]
    terms = zip(weights, checkpoints, strict=True)
    return sum((w * _compute_term(context, path, epsilon) for w, path in terms), torch.zeros(()))


def _compute_term(context: ScoringContext, checkpoint: ModelSource, epsilon: float) -> Tensor:
    context = context.with_checkpoint(checkpoint)
    is_saved = isinstance(checkpoint, str | Path)
    name = str(checkpoint) if is_saved else "An in-memory model"
    if not (is_saved and (path := Path(name).expanduser() / OPTIMIZER_FILE).exists()):
        log.info("%s has no %s, so its optimizer is assumed to be SGD.", name, OPTIMIZER_FILE)
        return context.compute_products(context.gradients.compute_gradients)

    def scale_gradients(queries: Sequence[Example]) -> LayerMatrices:
        state, matrices = load_file(path), context.gradients.compute_gradients(queries)

        def get_step_sizes(name: str, parameter: Tensor) -> Tensor:
            if f"step/{name}" not in state:  # it was not trained
                return torch.zeros(parameter.shape)
            correction = 1 - BETAS[1] ** float(state[f"step/{name}"])
            return 1 / ((state[f"exp_avg_sq/{name}"] / correction).sqrt() + epsilon)

        for layer, matrix in zip(context.gradients.capture.layers, matrices, strict=True):
            step_sizes = map(get_step_sizes, layer.parameter_names, layer.parameters)
            matrix *= layer.join_parameters(*step_sizes).to(matrix)
        return matrices

    return context.compute_products(scale_gradients, name=f"adam-{epsilon}")
