"""Cross-entropy over a large vocabulary, without a tokens-by-vocabulary matrix of logits.

The vocabulary is processed in blocks that fit the cache. Each block's logits are taken relative
to the target's, which is computed separately in full precision, so the small gradient of a
well-fitted token does not vanish in `1 - p`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from learnscope.models.kernels import linear

_ALIGNMENT = 32


@dataclass(frozen=True)
class _ExpTerms:
    """Exponentials of one chunk's shifted logits."""

    non_target_exp_sum: Tensor
    exp_sum: Tensor
    exp_blocks: list[Tensor]
    """Zero at the targets. Kept only if the layer's own gradient is needed."""


@dataclass(frozen=True)
class ChunkedLMHead:
    """A linear output layer. It caches the weights on first use."""

    layer: nn.Linear
    dtype: torch.dtype
    is_fused: bool = True
    """Whether losses use the fused computation, which has no second derivative."""

    @property
    def is_trained(self) -> bool:
        return any(parameter.requires_grad for parameter in self.layer.parameters())

    @property
    def block_size(self) -> int:
        return 2048 if self.layer.weight.is_cpu else 32768

    @property
    def chunk_size(self) -> int:
        return 1024 if self.layer.weight.is_cpu else 8192

    def compute_losses(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Return each token's cross-entropy, differentiably."""
        weight, bias = self.layer.weight, self.layer.bias
        return _CrossEntropy.apply(hidden.to(weight.dtype), weight, bias, targets, self)

    def sample_tokens(self, hidden: Tensor, uniform_samples: Tensor) -> Tensor:
        """Convert `[tokens, n]` uniform samples to token ids: first a block, then an id in it."""
        inputs = self._extend_inputs(hidden, hidden.new_zeros(len(hidden)))
        blocks, log_masses = self._table.split(self.block_size), []
        for block in blocks:
            logits = linear(inputs, block)
            maxima = logits.amax(1, keepdim=True)
            log_masses.append(logits.sub_(maxima).exp_().sum(1).to(hidden).log() + maxima[:, 0])
        probabilities = torch.stack(log_masses, 1).softmax(1)
        cumulative = probabilities.cumsum(1)
        block_ids = torch.searchsorted(cumulative, uniform_samples.contiguous())
        block_ids.clamp_(max=len(blocks) - 1)
        excess = cumulative.gather(1, block_ids) - uniform_samples
        quantiles = 1 - excess / probabilities.gather(1, block_ids).clamp(min=1e-30)
        tokens = block_ids * self.block_size
        for block_id in block_ids.unique().tolist():
            indices = (block_ids == block_id).nonzero(as_tuple=True)
            logits = linear(inputs[indices[0]], blocks[block_id]).to(hidden)
            offsets = torch.searchsorted(logits.softmax(1).cumsum_(1), quantiles[indices][:, None])
            tokens[indices] += offsets[:, 0].clamp_(max=logits.shape[1] - 1)
        return tokens

    @cached_property
    def _mean_row(self) -> Tensor:
        """Softmax ignores a shift common to all rows, and 16 bits are too few to carry one."""
        return self.layer.weight.detach().mean(0)

    @cached_property
    def _centered_bias(self) -> Tensor:
        weight, bias = self.layer.weight, self.layer.bias
        return weight.new_zeros(len(weight)) if bias is None else (bias - bias.mean()).detach()

    @cached_property
    def _table(self) -> Tensor:
        """The centered weight. Two more columns add the bias, subtract a shift and sum a block."""
        weight = self.layer.weight.detach()
        dtype = self.dtype if weight.dtype == torch.float32 else weight.dtype
        width, size = weight.shape[1], self.block_size
        aligned_width = -(-(width + 2) // _ALIGNMENT) * _ALIGNMENT
        table = weight.new_zeros(len(weight), aligned_width, dtype=dtype)
        for block, rows in zip(table.split(size), weight.split(size), strict=True):
            block[:, :width] = rows - self._mean_row
        table[:, width], table[:, width + 1] = self._centered_bias, 1
        return table

    def _extend_inputs(self, hidden: Tensor, shift: Tensor) -> Tensor:
        inputs = torch.cat([hidden, torch.stack([torch.ones_like(shift), -shift], dim=1)], dim=1)
        return F.pad(inputs, (0, self._table.shape[1] - inputs.shape[1])).to(self._table.dtype)

    def _iterate_exp_blocks(
        self, inputs: Tensor, targets: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each block of the table with its exp(logit - shift), zero at the targets."""
        block_ids, offsets = targets // self.block_size, (targets % self.block_size)[:, None]
        for block_id, block in enumerate(self._table.split(self.block_size)):
            exps = linear(inputs, block).exp_()
            columns = offsets.clamp(max=len(block) - 1)
            masked = exps.gather(1, columns).masked_fill_((block_ids == block_id)[:, None], 0)
            yield block, exps.scatter_(1, columns, masked)

    def _compute_max_logits(self, hidden: Tensor) -> Tensor:
        inputs = self._extend_inputs(hidden, hidden.new_zeros(len(hidden)))
        maxima = [linear(inputs, block).amax(1) for block in self._table.split(self.block_size)]
        return torch.stack(maxima).amax(0).to(hidden.dtype)

    def _forward_chunk(
        self, hidden: Tensor, targets: Tensor, keeps_blocks: bool
    ) -> tuple[Tensor, Tensor, _ExpTerms]:
        """Return each token's loss, its gradient with respect to `hidden`, and the softmax."""
        width = hidden.shape[1]
        target_rows = self.layer.weight[targets] - self._mean_row
        target_logits = (hidden * target_rows).sum(1) + self._centered_bias[targets]
        for has_overflowed in (False, True):
            shift = self._compute_max_logits(hidden) if has_overflowed else target_logits
            shift = shift.to(self._table.dtype).to(hidden.dtype)
            sums, exp_blocks = hidden.new_zeros(len(hidden), self._table.shape[1]), []
            inputs = self._extend_inputs(hidden, shift)
            for block, exps in self._iterate_exp_blocks(inputs, targets):
                sums += linear(exps, block.T)
                if keeps_blocks:
                    exp_blocks.append(exps)
            if sums.isfinite().all():
                break
        non_target_exp_sum = sums[:, width + 1]
        exp_sum = non_target_exp_sum + (target_logits - shift).exp()
        losses = F.softplus(non_target_exp_sum.log() + shift - target_logits)
        gradient = (sums[:, :width] - non_target_exp_sum[:, None] * target_rows) / exp_sum[:, None]
        return losses, gradient, _ExpTerms(non_target_exp_sum, exp_sum, exp_blocks)

    def _add_layer_gradient(
        self, total: Tensor, hidden: Tensor, targets: Tensor, cotangent: Tensor, terms: _ExpTerms
    ) -> None:
        """Add one chunk's gradient to `total`, whose last column is the bias's."""
        inputs = F.pad(hidden, (0, 1), value=1.0) * (cotangent / terms.exp_sum)[:, None]
        transposed = inputs.T.contiguous().to(self._table.dtype)
        for block, exps in zip(total.split(self.block_size), terms.exp_blocks, strict=True):
            block += linear(exps.T, transposed)
        total.index_add_(0, targets, inputs * -terms.non_target_exp_sum[:, None])


class _CrossEntropy(torch.autograd.Function):
    """Computes the gradient of `hidden` in the forward pass, while each block is available."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        head: ChunkedLMHead,
    ) -> Tensor:
        is_trained, size = any(ctx.needs_input_grad[1:3]), head.chunk_size
        chunks = list(zip(hidden.split(size), targets.split(size), strict=True))
        # One chunk's softmax is kept for the layer's gradient. The others are recomputed.
        results = [head._forward_chunk(*c, is_trained and c is chunks[-1]) for c in chunks]
        losses, gradients, terms = zip(*results, strict=True)
        ctx.head, ctx.last_terms = head, terms[-1]
        ctx.save_for_backward(torch.cat(gradients), hidden if is_trained else None, targets)
        return torch.cat(losses)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        head, (gradient, hidden, targets) = ctx.head, ctx.saved_tensors
        if hidden is None:
            return gradient * cotangent[:, None], None, None, None, None
        total = hidden.new_zeros(head.layer.out_features, hidden.shape[1] + 1)
        splits = [tensor.split(head.chunk_size) for tensor in (hidden, targets, cotangent)]
        for index, chunk in enumerate(zip(*splits, strict=True)):
            is_last = index == len(splits[0]) - 1
            terms = ctx.last_terms if is_last else head._forward_chunk(*chunk[:2], True)[2]
            head._add_layer_gradient(total, *chunk, terms)
        bias_gradient = total[:, -1] if ctx.needs_input_grad[2] else None
        return gradient * cotangent[:, None], total[:, :-1], bias_gradient, None, None
