"""The five fine-tuning methods, as losses that map `[..., classes]` logits to `[...]`."""

import torch
from torch import Tensor

from learnscope.models.divergence import compute_kl
from learnscope.settings.studies import RazorMethod

GRPO_GROUP_SIZE = 8
_KL_WEIGHT = 0.1


def compute_method_losses(
    method: RazorMethod, is_correct: Tensor, base_logits: Tensor, uniforms: Tensor, logits: Tensor
) -> Tensor:
    """Return the losses on ParityMNIST, where `is_correct` marks the digits of each image's parity.

    `uniforms` are `[images, GRPO_GROUP_SIZE]` uniform samples, and the only source of randomness.
    """
    parities = is_correct[:, 1].long()
    if method == "sft1":
        return compute_cross_entropy(logits, parities)
    if method == "sft2":
        return compute_cross_entropy(logits, parities + 4 * (uniforms[:, 0] < 0.5))
    if method == "oracle":  # the closest distribution to the base model's that is always correct
        targets = base_logits.masked_fill(~is_correct, -torch.inf).softmax(1)
        return -(targets * logits.log_softmax(-1)).sum(-1)
    losses = compute_grpo_losses(logits, is_correct.float(), uniforms)
    return losses + _KL_WEIGHT * compute_kl(logits, base_logits) if method == "grpo_kl" else losses


def compute_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return -logits.log_softmax(-1).gather(-1, labels.expand(logits.shape[:-1])[..., None])[..., 0]


def compute_grpo_losses(logits: Tensor, class_rewards: Tensor, uniforms: Tensor) -> Tensor:
    """Return on-policy GRPO losses, sampling one class for each of `[..., samples]` `uniforms`.

    With one step per batch the importance ratio is one, so there is nothing to clip.
    """
    log_policy = logits.log_softmax(-1)
    samples = sample_classes(log_policy.detach().exp(), uniforms)
    rewards = class_rewards.expand_as(logits).gather(-1, samples)
    advantages = (rewards - rewards.mean(-1, keepdim=True)) / (rewards.std(-1, keepdim=True) + 1e-8)
    return -(advantages * log_policy.gather(-1, samples)).mean(-1)


def sample_classes(probabilities: Tensor, uniforms: Tensor) -> Tensor:
    cumulative = probabilities.cumsum(-1)
    scaled = uniforms * cumulative[..., -1:]
    return torch.searchsorted(cumulative, scaled, right=True).clamp(max=cumulative.shape[-1] - 1)
