"""How a content gradient reweights the two projected factors at each position.

Output gradients are normalized, so a learned token counts as much as a surprising one. Inputs,
which are whitened, are weighted by their norm, which is large for rare ones. Each input also
includes the preceding tokens, which associates a value with the name before it.
"""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F

# Chosen on facts and a model that the style study does not report on.
_CONTEXT_TOKENS, _CONTEXT_WEIGHT = 10, 0.2


@dataclass(frozen=True)
class ContentWeighting:
    is_sequential: bool
    """Whether positions are tokens in order."""

    def weight_inputs(self, inputs: Tensor) -> Tensor:
        """Weight `[..., positions, k]` inputs."""
        return self._add_context(inputs * inputs.norm(dim=-1, keepdim=True))

    def pull_back(self, cotangent: Tensor, inputs: Tensor) -> Tensor:
        """Convert a cotangent of the weighted inputs to one of the inputs, at fixed weights."""
        return self._add_context(cotangent.flip(-2)).flip(-2) * inputs.norm(dim=-1, keepdim=True)

    def _add_context(self, values: Tensor) -> Tensor:
        if not self.is_sequential:
            return values
        windows = F.pad(values, (0, 0, _CONTEXT_TOKENS - 1, 0)).unfold(-2, _CONTEXT_TOKENS, 1)
        return values + _CONTEXT_WEIGHT * windows.sum(-1)


def l2_normalize(vectors: Tensor) -> Tensor:
    """Normalize the last axis at any scale, leaving zero vectors at zero."""
    scale = vectors.abs().amax(dim=-1, keepdim=True)
    return F.normalize(vectors / scale.where(scale > 0, 1), dim=-1)
