"""Distances between two models' weights, with any adapter merged into its base."""

import re
from collections.abc import Callable

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import Tensor

from learnscope.drift.results import LayerWeights, WeightDrift
from learnscope.errors import LearnscopeError
from learnscope.models import adapters
from learnscope.models.base import ModelWrapper
from learnscope.storage.tensors import Tensors

_MIN_LANCZOS_SIZE = 64
_IN_BLOCK = re.compile(r"\.\d+\.")  # a transformer block's parameters are never indexed by token


def compute_weight_drift(
    base: ModelWrapper,
    tuned: ModelWrapper,
    get_fishers: Callable[[tuple[str, ...]], dict[str, Tensors]],
    token_ids: Tensor | None,
) -> tuple[WeightDrift, dict[str, float]]:
    """Return the distances, and the Fisher-weighted distance on each dataset.

    `token_ids` maps each base token to its id in the tuned model, if the vocabularies differ.
    """
    if any(adapters.has_quantized_weights(model.module) for model in (base, tuned)):
        raise LearnscopeError("they are quantized")
    base_weights, tuned_weights = (adapters.get_effective_weights(m.module) for m in (base, tuned))
    if unmatched_names := set(base_weights) ^ set(tuned_weights):
        raise LearnscopeError(f"only one of the models has the parameter {min(unmatched_names)}")
    first_names: dict[int, str] = {}
    tied_names, untied_names = set(), []
    module = adapters.clone_without_adapter(base.module)
    for name, parameter in module.named_parameters(remove_duplicate=False):
        name = adapters.strip_adapter_name(name)
        if (first_name := first_names.setdefault(id(parameter), name)) != name:
            # An adapter can change one use of a tied parameter, such as the output layer.
            if all(torch.equal(w[name](), w[first_name]()) for w in (base_weights, tuned_weights)):
                tied_names.add(name)
            else:
                untied_names.append(name)
    fishers = get_fishers(tuple(untied_names))
    layers, distances = [], dict.fromkeys(fishers, 0.0)
    for name in (name for name in base_weights if name not in tied_names):
        before, after = base_weights[name]().detach(), tuned_weights[name]().detach()
        if token_ids is not None and len(before) == len(token_ids) and not _IN_BLOCK.search(name):
            common_ids = (token_ids >= 0).nonzero()[:, 0]
            delta = torch.zeros_like(before)
            delta[common_ids] = after[token_ids[common_ids]].to(before) - before[common_ids]
        elif before.shape != after.shape:
            raise LearnscopeError(f"{name} has shapes {list(before.shape)} and {list(after.shape)}")
        else:
            delta = after.to(before) - before
        spectral_norm = compute_spectral_norm(delta.flatten(1)) if delta.ndim > 1 else None
        layers.append(LayerWeights(name, delta.numel(), float(delta.abs().mean()), spectral_norm))
        for split, fisher in fishers.items():
            distances[split] += float((fisher[name] * delta * delta).sum())
    parameter_count = sum(layer.parameters for layer in layers)
    l1 = sum(layer.l1 * layer.parameters for layer in layers) / parameter_count
    return WeightDrift(l1, sum(layer.spectral_norm or 0.0 for layer in layers), layers), distances


def compute_spectral_norm(matrix: Tensor) -> float:
    """Return the largest singular value, by Lanczos iteration if `matrix` is large."""
    scale = float(matrix.abs().max())
    if not 0 < scale < torch.inf:
        return scale
    scaled = (matrix if len(matrix) <= matrix.shape[1] else matrix.T) / scale
    if len(scaled) < _MIN_LANCZOS_SIZE:
        return scale * float(torch.linalg.eigvalsh(scaled @ scaled.T)[-1].sqrt())

    def multiply_gram(vector: np.ndarray) -> np.ndarray:
        return (scaled @ (scaled.new_tensor(vector).flatten() @ scaled)).cpu().numpy()

    gram = LinearOperator((len(scaled), len(scaled)), multiply_gram, dtype=np.float64)
    initial = np.random.default_rng(0).standard_normal(len(scaled))
    return scale * float(eigsh(gram, 1, v0=initial, tol=1e-4, return_eigenvectors=False)[0]) ** 0.5
