"""Checks for indexes that earlier versions wrote."""

import json
from pathlib import Path

import numpy as np

from learnscope.errors import LearnscopeError
from learnscope.gradients.sketch import Sketcher
from learnscope.index.reader import Manifest
from learnscope.index.shards import list_shards
from learnscope.objectives.encoding import RowEncoder
from learnscope.storage.migrations import strip_configuration

_MAX_RELATIVE_ERROR = 0.2  # above that of a 16-bit sketch


def verify_legacy_index(
    sketcher: Sketcher, encoder: RowEncoder, directory: Path, manifest: Manifest
) -> None:
    """Recompute one row of a version 0.1 index, whose fingerprint omits the configuration."""
    if strip_configuration(manifest.fingerprint) != manifest.fingerprint:
        return
    shards = list_shards(directory, manifest.digest, manifest.checksummed)
    if not shards or not shards[0].is_valid() or encoder.model.kind == "custom":
        return
    token_counts = shards[0].read_column("tokens").to_numpy()
    if not token_counts.any():
        return
    row = int(np.where(token_counts > 0, token_counts, np.inf).argmin())
    examples = encoder.encode([json.loads(shards[0].read_column("record")[row].as_py())])
    scaled, scales = shards[0].open_sketches().read_rows(np.array([row]))
    stored = scaled.float() * scales
    with sketcher.capture.open_session() as session:
        error = (sketcher.sketch(session, examples).values - stored).norm() / stored.norm()
    is_precise = manifest.settings["precision"] in ("auto", "fp32")
    if examples[0].size != token_counts[row] or (is_precise and error > _MAX_RELATIVE_ERROR):
        raise LearnscopeError(
            f"The model does not reproduce the sketch of row {row} in {directory}: its config, "
            "adapter config or tokenizer has changed. Restore it, or index again."
        )
