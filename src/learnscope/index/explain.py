"""Splits one row's score among its tokens, the modules and the attention heads.

A score is linear in the row's sketch, and the sketch is a sum over positions and layers, so the
terms are exact and sum to the score.
"""

import re
from functools import partial

import numpy as np
import torch
from torch import Tensor

from learnscope.data.batching import Batch
from learnscope.data.examples import Example
from learnscope.data.layout import BatchLayout
from learnscope.gradients.capture import CallbackReducer
from learnscope.gradients.content import l2_normalize
from learnscope.gradients.sketch import Sketcher
from learnscope.influence.results import Explanation
from learnscope.models.session import ModelSession
from learnscope.models.text import TextModel

_ATTENTION_OUTPUT = re.compile(
    r"(attn|attention)\.(output\.)?(o_proj|out_proj|c_proj|dense|out_lin|wo|o)(\.lora_A\.\w+)?$",
    re.IGNORECASE,
)


def explain_score(
    sketcher: Sketcher, session: ModelSession, example: Example, direction: Tensor, baseline: float
) -> Explanation:
    """Decompose the product of `example`'s sketch with the `[layers, p * p]` `direction`."""
    model, layers = session.model, sketcher.capture.layers
    assert isinstance(model, TextModel) and example.token_ids is not None
    head_count = getattr(model.config, "num_attention_heads", 0)
    direction = direction.view(len(layers), sketcher.dim, sketcher.dim)
    token_scores, layer_scores = torch.zeros(len(example.token_ids)), torch.zeros(len(layers))
    head_scores: dict[str, Tensor] = {}

    def add_layer_scores(
        positions: Tensor, index: int, inputs: Tensor, gradient: Tensor, layout: BatchLayout
    ) -> None:
        layer, mask = layers[index], layout.get_token_mask()
        assert mask is not None
        projection = sketcher.projections[index].to(layer.device, torch.float32)
        outputs = layout.group_by_row(layer.project_outputs(gradient, projection.outputs))[0]
        projected = layout.group_by_row(layer.project_inputs(inputs, projection.inputs))[0]
        if content := sketcher.content:
            outputs = l2_normalize(outputs)
        cotangent = outputs @ direction[index].to(outputs)
        if content:
            cotangent = content.pull_back(cotangent, projected)
        scores = (cotangent * projected).sum(1).cpu()
        layer_scores[index] += scores.sum()
        if (source_mask := layout.get_source_mask()) is not None and len(
            scores
        ) == source_mask.numel():
            mask, positions = source_mask, torch.arange(int(source_mask.sum()))
        if not layer.has_positions or not len(scores) or len(scores) % mask.numel():
            # A layer on a pooled vector, such as a classifier's head, has no token position.
            token_scores[positions] += scores.sum() / len(positions)
            return
        token_scores[positions] += scores.view(*mask.shape, -1).sum(2)[mask]
        width = inputs.shape[-1]
        if head_count and _ATTENTION_OUTPUT.search(layer.name) and width % head_count == 0:
            products = cotangent @ projection.inputs[:, :width] * inputs.view(-1, width)
            by_head = products.sum(0).view(head_count, -1).sum(1).cpu()
            head_scores[layer.name] = head_scores.get(layer.name, 0) + by_head

    for term in example.split_terms():
        positions = np.concatenate([np.asarray(segment.positions) for segment in term.segments])
        reducer = CallbackReducer(partial(add_layer_scores, torch.from_numpy(positions)))
        sketcher.capture.reduce_batch(session, Batch([term]), reducer, sketcher.loss_function)
    return Explanation(
        tokens=model.row_tokenizer.decode_tokens(example.token_ids),
        token_scores=token_scores.tolist(),
        modules=dict(zip((layer.name for layer in layers), layer_scores.tolist(), strict=True)),
        heads={x.name: head_scores[x.name].tolist() for x in layers if x.name in head_scores},
        baseline=baseline,
    )
