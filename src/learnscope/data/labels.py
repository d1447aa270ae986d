"""Encodes a classifier's label, which may be a class name, a class index or a list of values."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from learnscope.data.values import UnusableRowError

NO_LABEL = "`label` is missing"


@dataclass(frozen=True)
class LabelSpace:
    names: tuple[str, ...]
    problem: Literal["single_label", "multi_label", "regression"]

    @staticmethod
    def from_config(config: Any) -> "LabelSpace":
        names = tuple(str(config.id2label[index]) for index in range(config.num_labels))
        if config.problem_type == "multi_label_classification":
            return LabelSpace(names, "multi_label")
        is_regression = config.problem_type == "regression" or len(names) == 1
        return LabelSpace(names, "regression" if is_regression else "single_label")

    def encode(self, label: Any) -> np.ndarray:
        if label is None:
            raise UnusableRowError(NO_LABEL)
        label = label.tolist() if hasattr(label, "tolist") else label
        if self.problem == "single_label":
            return np.array(self._get_class_index(label))
        with suppress(ValueError, TypeError):
            values = np.array(json.loads(label) if isinstance(label, str) else label, np.float32)
            if values.size == len(self.names) and np.isfinite(values).all():
                return values.reshape(-1)
        raise UnusableRowError(f"label {label!r} is not {len(self.names)} finite number(s)")

    def _get_class_index(self, label: Any) -> int:
        text = str(label).strip().casefold()
        names = [name.casefold() for name in self.names]
        if text in names:
            return names.index(text)
        with suppress(ValueError):
            index = float({"false": "0", "true": "1"}.get(text, text))
            if index.is_integer() and 0 <= index < len(names):
                return int(index)
        valid_labels = f"{', '.join(self.names[:20])} or 0 to {len(names) - 1}"
        raise UnusableRowError(f"label {label!r} is not one of {valid_labels}")
