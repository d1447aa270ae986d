"""MC-MLM: trains a copy of the language-model head on vectors cached at the scored positions.

Only the choices' rows of the output layer are copied. Each target uses the pretrained vocabulary
normalizer, so an untrained head returns the zero-shot scores, and for one-token choices the
normalizer cancels. Caching is exact because the encoder is frozen and has no dropout, and the
head is untied from the input embeddings.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from learnscope.data.examples import Segment
from learnscope.errors import LearnscopeError
from learnscope.models.adapters import unwrap_peft_model
from learnscope.models.kernels import linear
from learnscope.models.session import open_session
from learnscope.models.text import LanguageModel
from learnscope.probe.fit import Scorer
from learnscope.probe.scoring import ScoredItems


@dataclass(frozen=True)
class PretrainedHead:
    """The layers of a language-model head. A causal model has only `output`."""

    output: Any
    dense: Any = None
    norm: Any = None
    activation: Callable[[Tensor], Tensor] = F.gelu

    def transform(self, vectors: Tensor) -> Tensor:
        return vectors if self.dense is None else self.norm(self.activation(self.dense(vectors)))


def find_head(model: LanguageModel) -> PretrainedHead:
    """Return the output layer, with the layers before it if they reproduce its input."""
    from transformers.activations import ACT2FN

    output = model.get_output_layer()
    if model.kind == "seq2seq" or not isinstance(output, nn.Linear):
        raise LearnscopeError("Curves need a masked or causal model with a linear output layer.")
    module: Any = unwrap_peft_model(model.module)
    candidates = set(module.modules()) - set(module.base_model.modules()) - {output}
    dense_layers = [layer for layer in candidates if isinstance(layer, nn.Linear)]
    norms = [layer for layer in candidates if isinstance(layer, nn.LayerNorm)]
    if len(dense_layers) == len(norms) == 1:
        inputs: list[Tensor] = []
        with (
            open_session(model) as session,
            dense_layers[0].register_forward_pre_hook(lambda _, args: inputs.append(args[0])),
            output.register_forward_pre_hook(lambda _, args: inputs.append(args[0])),
        ):
            model.compute_features(model.build_inputs([Segment(np.arange(4, 7), 3)]), session)
        for name in ("gelu", getattr(model.config, "hidden_act", "gelu")):
            head = PretrainedHead(output, dense_layers[0], norms[0], ACT2FN[name])
            if torch.allclose(head.transform(inputs[0]), inputs[1], atol=1e-4):
                return head
    return PretrainedHead(output)


def replicate_parameter(value: Tensor, seed_count: int) -> nn.Parameter:
    return nn.Parameter(value.detach().float().expand(seed_count, *value.shape).clone())


def sample_weights(seeds: tuple[int, ...], *shape: int) -> Tensor:
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    return 0.02 * torch.stack([torch.randn(shape, generator=rng) for rng in generators])


def apply_linear_by_seed(inputs: Tensor, weights: Tensor, biases: Tensor) -> Tensor:
    """Apply each seed's layer to its slice of the `[seeds, ..., width]` inputs."""
    flat = inputs.flatten(1, -2)
    if flat.shape[1] > 256:  # large enough for `linear` to be faster
        flat = torch.stack([linear(*args) for args in zip(flat, weights, biases, strict=True)])
    else:  # in this operand order, the gradient of `weights` has their memory layout
        flat = torch.baddbmm(biases[:, :, None], weights, flat.mT).mT
    return flat.unflatten(1, inputs.shape[1:-1])


class ClozeHeads(nn.Module):
    """One head for each seed. Unless `is_mlp`, only the output rows of `tokens` are trained."""

    def __init__(
        self, head: PretrainedHead, tokens: Tensor, seeds: tuple[int, ...], is_mlp: bool
    ) -> None:
        super().__init__()
        self.head, self.tokens, self.is_mlp = head, tokens, is_mlp

        def replicate_layer(*values: Tensor) -> list[nn.Parameter]:
            return [replicate_parameter(value, len(seeds)) for value in values]

        weight, bias = (value[tokens].detach().float() for value in _get_affine(head.output))
        self.initial_weight, self.initial_bias = weight, bias
        self.output_weight, self.output_bias = replicate_layer(weight, bias)
        if is_mlp and head.dense:
            self.dense_weight, self.dense_bias = replicate_layer(*_get_affine(head.dense))
            self.norm_weight, self.norm_bias = replicate_layer(*_get_affine(head.norm))
        elif is_mlp:  # a new residual layer, initialized to the identity
            zeros = weight.new_zeros(weight.shape[1], weight.shape[1])
            self.dense_weight = nn.Parameter(sample_weights(seeds, *zeros.shape).to(zeros.device))
            self.dense_bias = replicate_parameter(zeros[0], len(seeds))
            self.residual_weight, self.residual_bias = replicate_layer(zeros, zeros[0])

    def build_scorer(self, scored: ScoredItems) -> Scorer:
        device = self.output_weight.device
        vectors, slots = scored.vectors.to(device), scored.slots.to(device)
        rows = torch.searchsorted(self.tokens, scored.tokens).to(device)
        with torch.no_grad():
            features = self.head.transform(vectors)
        initial_logits = [
            (features[s] * self.initial_weight[r]).sum(-1) + self.initial_bias[r]
            for s, r in zip(slots.split(256), rows.split(256), strict=True)
        ]
        offsets = scored.log_probs.to(device) - torch.cat(initial_logits)
        if (slots == slots[:, :1, :1]).logical_or(scored.weights.to(device) == 0).all():
            slots = slots[:, :1, :1]  # all choices of an item use one vector

        def score_batch(batch: Tensor) -> Tensor:
            indices = slots[batch]
            hidden = self._apply_mlp(vectors[indices]) if self.is_mlp else features[indices]
            index = torch.arange(len(batch), device=device).view(-1, 1, 1, 1), rows[batch]
            logits = (hidden * self.output_weight[index]).sum(-1) + self.output_bias[index]
            return scored.sum_by_choice((logits + offsets[batch]).cpu(), batch)

        return score_batch

    def _apply_mlp(self, vectors: Tensor) -> Tensor:
        head = self.head
        inputs = vectors if head.dense else F.layer_norm(vectors, vectors.shape[-1:])
        hidden = head.activation(apply_linear_by_seed(inputs, self.dense_weight, self.dense_bias))
        if head.dense is None:
            return vectors + apply_linear_by_seed(hidden, self.residual_weight, self.residual_bias)
        hidden = F.layer_norm(hidden, hidden.shape[-1:], eps=head.norm.eps)
        return hidden * self.norm_weight[:, None, None, None] + self.norm_bias[:, None, None, None]


def _get_affine(layer: Any) -> tuple[Tensor, Tensor]:
    bias = layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias
    return layer.weight, bias
