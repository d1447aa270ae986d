"""The diagonal of the Fisher information: squared gradients under labels that the model samples."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from learnscope.data.batching import Batch
from learnscope.data.examples import Example
from learnscope.models.adapters import clone_merged, strip_adapter_name
from learnscope.models.base import ModelWrapper
from learnscope.models.session import open_session
from learnscope.progress import show_progress


def compute_diagonal_fisher(
    model: ModelWrapper, examples: Sequence[Example], untied_names: Sequence[str] = ()
) -> dict[str, Tensor]:
    """Return the mean per prediction, so half the Fisher-weighted distance approximates the KL.

    Each use of a tied parameter that is in `untied_names` is differentiated separately.
    """
    module = clone_merged(model.module).requires_grad_()
    for name in untied_names:
        parent, _, leaf = name.rpartition(".")
        setattr(module.get_submodule(parent), leaf, nn.Parameter(module.get_parameter(name).data))
    parameters = {strip_adapter_name(name): p for name, p in module.named_parameters()}
    sums = {name: torch.zeros_like(parameter) for name, parameter in parameters.items()}
    generator, prediction_count = torch.Generator().manual_seed(0), 0
    with open_session(model.with_module(module), gradients="parameters") as session:
        for example in show_progress(examples, "Fisher", delay=1):
            for segment in example.segments:  # sampled labels make segments independent
                outputs = session.forward(Batch.from_segments([segment]))
                uniform_samples = torch.rand(len(outputs.features), 1, generator=generator)
                labels = outputs.sample_labels(uniform_samples.to(outputs.features))[:, 0]
                loss = replace(outputs, targets=labels).token_losses.sum()
                gradients = torch.autograd.grad(loss, list(parameters.values()), allow_unused=True)
                for total, gradient in zip(sums.values(), gradients, strict=True):
                    if gradient is not None:
                        total.addcmul_(gradient, gradient)
                prediction_count += len(outputs.features)
    return {name: total.div_(prediction_count) for name, total in sums.items()}
