"""Makes a classifier's rows usable when they have no label."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from learnscope.data.batching import Batch
from learnscope.data.examples import IGNORE_INDEX, Example
from learnscope.data.labels import NO_LABEL
from learnscope.data.values import UnusableRowError
from learnscope.models.image import ImageClassifier
from learnscope.models.session import open_session
from learnscope.models.text import Classifier
from learnscope.progress import log
from learnscope.settings.base import ReadSettings


def allow_missing_label(
    model: Classifier | ImageClassifier, example: Example, settings: ReadSettings
) -> Example:
    """Encode a row that lacks only its label, with no target."""
    if example.problem == NO_LABEL and model.label_space.problem == "single_label":
        record = example.record if isinstance(example.record, Mapping) else {"text": example.record}
        record = {**record, settings.label_column or "label": model.label_space.names[0]}
        with suppress(UnusableRowError):
            encoded = model.encode_row(record, settings)
            example = replace(example, segments=encoded.segments, token_ids=encoded.token_ids)
            return _set_target(replace(example, problem=None), IGNORE_INDEX)
    return example


def label_by_prediction(
    model: Classifier | ImageClassifier, query: Example, settings: ReadSettings
) -> Example:
    """Give a query without a label the model's own prediction."""
    unlabeled = allow_missing_label(model, query, settings)
    if unlabeled is query:
        return query
    with open_session(model) as session:
        logits = [session.forward(Batch([term])).features[0] for term in unlabeled.split_terms()]
    label = int(sum(logits[1:], logits[0]).argmax())
    name = model.label_space.names[label]
    log.info("Query %d has no label, so it takes the prediction %r.", query.row, name)
    return _set_target(unlabeled, label)


def _set_target(example: Example, target: int) -> Example:
    segments = [replace(segment, targets=np.array(target)) for segment in example.segments]
    return replace(example, segments=segments)
