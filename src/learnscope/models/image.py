"""Hugging Face image classifiers. A row is an image's path and its label."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from learnscope.data.examples import Example, Segment
from learnscope.data.images import IMAGE_COLUMN, load_image
from learnscope.data.labels import LabelSpace
from learnscope.data.readers import DataSource, read_records
from learnscope.data.values import UnusableRowError, get_column_value
from learnscope.errors import summarize_error
from learnscope.models.base import ModelWrapper, upcast_to_float32
from learnscope.models.outputs import ModelOutputs, build_label_outputs
from learnscope.models.session import ModelSession
from learnscope.settings.base import ReadSettings
from learnscope.storage.serialization import compute_json_digest

_TOKENS_PER_IMAGE = 128  # an image's size under `batch_tokens`


class ImageClassifier(ModelWrapper):
    kind = "image"

    def __init__(self, module: Any, processor: Any, source_name: str | None) -> None:
        super().__init__(module, source_name)
        self.processor, self.label_space = processor, LabelSpace.from_config(module.config)

    def read_records(
        self, source: DataSource, settings: ReadSettings, strict: bool, columns: Sequence[str]
    ) -> Iterator[Any]:
        return read_records(source, (IMAGE_COLUMN,))

    def encode_row(self, record: Any, settings: ReadSettings) -> Example:
        paths = (record, get_column_value(record, IMAGE_COLUMN), get_column_value(record, "text"))
        if (path := next((str(p) for p in paths if isinstance(p, str | Path)), None)) is None:
            raise UnusableRowError(f"it has no file path in `{IMAGE_COLUMN}`")
        try:
            try:
                load_image(path)
            except OSError as error:
                raise UnusableRowError(f"cannot read {path}: {summarize_error(error)}") from None
            label = self.label_space.encode(
                get_column_value(record, settings.label_column or "label")
            )
        except UnusableRowError as error:
            error.text = path
            raise
        return Example(0, record, path, [Segment(path, _TOKENS_PER_IMAGE, targets=label)])

    def collate(self, segments: Sequence[Segment]) -> tuple[Tensor, Tensor]:
        pixels = self.processor([load_image(s.inputs) for s in segments], return_tensors="pt")
        targets = torch.from_numpy(np.stack([segment.targets for segment in segments]))
        return pixels["pixel_values"].to(self.device), targets.to(self.device)

    def forward(self, collated: tuple[Tensor, Tensor], session: ModelSession) -> ModelOutputs:
        pixels, targets = collated
        with session.autocast():
            logits = upcast_to_float32(self.module(pixel_values=pixels).logits)
        return build_label_outputs(logits, targets, self.label_space.problem)

    def compute_fingerprint(self) -> str:
        fingerprint, preprocessing = super().compute_fingerprint(), self.processor.to_json_string()
        return (
            f"{fingerprint.partition('+')[0]}+{compute_json_digest([fingerprint, preprocessing])}"
        )
