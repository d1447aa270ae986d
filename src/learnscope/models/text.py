"""Hugging Face language models and sequence classifiers."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from learnscope.data.batching import Batcher, pad_ids
from learnscope.data.examples import IGNORE_INDEX, Example, Segment
from learnscope.data.labels import LabelSpace
from learnscope.data.readers import DataSource
from learnscope.data.rows import read_rows
from learnscope.data.tokenization import ModelKind, RowTokenizer
from learnscope.errors import LearnscopeError
from learnscope.models.adapters import unwrap_peft_model
from learnscope.models.architectures import is_wrapper
from learnscope.models.base import ModelWrapper, upcast_to_float32
from learnscope.models.outputs import ModelOutputs, build_label_outputs
from learnscope.models.patching import replace_forward, run_eagerly, set_mode
from learnscope.models.precision import is_plain_linear
from learnscope.models.session import ModelSession
from learnscope.progress import log
from learnscope.settings.base import ReadSettings

Collated = tuple[dict[str, Any], Tensor]
_DEFAULT_CONTEXT_LENGTH = 2048
_MAX_LOGITS_PER_BATCH = 1 << 27  # for a model that needs its own head


class TextModel(ModelWrapper):
    def __init__(
        self, module: Any, tokenizer: Any, kind: ModelKind, source_name: str | None
    ) -> None:
        super().__init__(module, source_name)
        self.kind, self.tokenizer = kind, tokenizer
        self.config = module.config.get_text_config()
        self.initialized_parameters: set[str] = set()
        """Those of a new classification head, which its checkpoint did not provide."""
        self.row_tokenizer = RowTokenizer(
            tokenizer,
            kind,
            _get_context_length(module, self.config, tokenizer),
            self.config.vocab_size,
            LabelSpace.from_config(module.config) if kind == "classifier" else None,
        )

    def read_records(
        self, source: DataSource, settings: ReadSettings, strict: bool, columns: Sequence[str]
    ) -> Iterator[Any]:
        if self.kind != "classifier" and (settings.label_column or settings.text_pair_column):
            raise LearnscopeError(
                "Labels and text pairs are for classifiers, and this is a language model. "
                "To make it a classifier, fine-tune it with --labels NAME NAME ..."
            )
        return read_rows(source, settings, strict, columns)

    def encode_row(self, record: Any, settings: ReadSettings) -> Example:
        return self.row_tokenizer.encode_row(record, settings)

    def list_active_modules(self) -> dict[str, nn.Module]:
        modules = super().list_active_modules()
        if not is_wrapper(self.module):
            return modules
        inner = unwrap_peft_model(self.module)
        heads = [child for child in inner.children() if child is not inner.base_model]
        if self.kind == "causal":
            heads = [inner.get_output_embeddings()]
        active = {module for root in (inner.get_decoder(), *heads) for module in root.modules()}
        return {name: module for name, module in modules.items() if module in active}

    def build_inputs(self, segments: Sequence[Segment]) -> dict[str, Any]:
        ids, pad_id = [s.inputs for s in segments], getattr(self.config, "pad_token_id", 0)
        if self.kind == "causal":
            # No token attends to padding on its right, and attention is faster without a mask.
            # An id other than `pad_id` avoids transformers' warning about the missing mask.
            return {"input_ids": pad_ids(ids, int(pad_id == 0), self.device), "use_cache": False}
        inputs = {"input_ids": pad_ids(ids, max(pad_id or 0, 0), self.device)}
        inputs["attention_mask"] = pad_ids([np.ones(s.size) for s in segments], 0, self.device)
        if any(segment.token_types is not None for segment in segments):
            types = [np.zeros(s.size) if s.token_types is None else s.token_types for s in segments]
            inputs["token_type_ids"] = pad_ids(types, 0, self.device)
        return inputs


class LanguageModel(TextModel):
    def __init__(
        self, module: Any, tokenizer: Any, kind: ModelKind, source_name: str | None
    ) -> None:
        super().__init__(module, tokenizer, kind, source_name)
        self.linear_head = self._find_linear_head()

    def get_output_layer(self) -> nn.Module | None:
        return self.module.get_output_embeddings()  # type: ignore[operator]

    def build_batcher(self, batch_tokens: int | None = None) -> Batcher:
        batcher = super().build_batcher(batch_tokens)
        if self.linear_head is None and batch_tokens is None:
            limit = _MAX_LOGITS_PER_BATCH // self.row_tokenizer.vocabulary_size
            batcher.max_tokens = min(batcher.max_tokens, limit)
        return batcher

    def with_module(self, module: nn.Module) -> Self:
        wrapper = super().with_module(module)
        wrapper.linear_head = wrapper._find_linear_head()
        return wrapper

    def compute_features(self, inputs: dict[str, Any], session: ModelSession) -> Tensor:
        """Return each position's input to `linear_head`, or its logits if there is none."""
        with session.autocast():
            if self.linear_head is None:
                return self.module(**inputs).logits
            hidden_states = []

            def stop_forward(hidden: Tensor) -> Tensor:
                hidden_states.append(hidden)
                raise _StopForward

            with replace_forward(self.linear_head, stop_forward), suppress(_StopForward):
                self.module(**inputs)
            return hidden_states[0]

    def collate(self, segments: Sequence[Segment]) -> Collated:
        """Return the inputs, and the flat position, target and segment of each prediction."""
        # On the host, so that a GPU does not synchronize.
        targets = pad_ids([s.targets for s in segments], IGNORE_INDEX, torch.device("cpu"))
        positions = (targets.flatten() != IGNORE_INDEX).nonzero()[:, 0]
        segment_indices = positions // targets.shape[1]
        indices = torch.stack([positions, targets.flatten()[positions], segment_indices])
        return self.build_inputs(segments), indices.to(self.device, non_blocking=True)

    def forward(self, collated: Collated, session: ModelSession) -> ModelOutputs:
        inputs, (positions, targets, segment_indices) = collated
        features = self.compute_features(inputs, session)
        scored = upcast_to_float32(features.flatten(0, 1).index_select(0, positions))
        return ModelOutputs(scored, targets, segment_indices, len(features), session.lm_head)

    def _find_linear_head(self) -> nn.Linear | None:
        """Return large values from the output layer, and check that they arrive as the logits.

        That detects any scaling, capping or added bias, however small the real logits are.
        """
        layer = self.get_output_layer()
        if isinstance(layer, nn.Linear) and is_plain_linear(layer) and not layer._forward_hooks:
            segment = Segment(np.arange(4, 7) % self.row_tokenizer.vocabulary_size, 3)
            values = torch.linspace(-200, 200, 3 * layer.out_features)
            expected, shapes = values.view(1, 3, -1).to(layer.weight), []

            def return_expected(hidden: Tensor) -> Tensor:
                shapes.append(hidden.shape[:-1])
                return expected.clone()

            with (
                set_mode(self.module, "eval"),
                run_eagerly(self.module),
                replace_forward(layer, return_expected),
                torch.no_grad(),
            ):
                logits = self.module(**self.build_inputs([segment])).logits
            if shapes == [(1, 3)] and torch.equal(logits.to(expected), expected):
                return layer
        log.info("This model's logits are not a linear layer's output, so its own head is used.")
        return None


class Classifier(TextModel):
    @property
    def label_space(self) -> LabelSpace:
        assert self.row_tokenizer.label_space is not None
        return self.row_tokenizer.label_space

    def build_batcher(self, batch_tokens: int | None = None) -> Batcher:
        # A decoder finds a row's last token by the padding id, so it cannot batch without one.
        can_pad = getattr(self.config, "pad_token_id", None) is not None
        return super().build_batcher(batch_tokens) if can_pad else Batcher(1, max_rows=1)

    def collate(self, segments: Sequence[Segment]) -> Collated:
        targets = torch.from_numpy(np.stack([segment.targets for segment in segments]))
        return self.build_inputs(segments), targets.to(self.device)

    def forward(self, collated: Collated, session: ModelSession) -> ModelOutputs:
        inputs, targets = collated
        with session.autocast():
            logits = upcast_to_float32(self.module(**inputs).logits)
        return build_label_outputs(logits, targets, self.label_space.problem)


class _StopForward(Exception):
    """Ends a forward pass before the logits are computed."""


def _get_context_length(module: nn.Module, config: Any, tokenizer: Any) -> int:
    position_count = getattr(config, "max_position_embeddings", None)
    if not position_count or position_count < 0:
        max_length = getattr(tokenizer, "model_max_length", 0)
        return max_length if 0 < max_length < 1 << 24 else _DEFAULT_CONTEXT_LENGTH
    for name, layer in module.named_modules():  # RoBERTa's positions start after its padding id
        if name.endswith("position_embeddings") and getattr(layer, "padding_idx", None) is not None:
            return position_count - int(layer.padding_idx) - 1
    return position_count
