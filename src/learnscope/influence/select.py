"""`learnscope select`: the rows with the highest scores, or all the others, as a data file."""

from pathlib import Path
from typing import Unpack

import numpy as np

from learnscope.data.digests import compute_rows_digest
from learnscope.data.export import check_export_format, export_rows
from learnscope.data.readers import DataSource, get_source_name, read_records
from learnscope.data.rows import get_header_columns
from learnscope.errors import LearnscopeError
from learnscope.influence.ranking import list_top_rows
from learnscope.influence.stored_scores import ScoreSource, StoredScores, read_scores
from learnscope.progress import log
from learnscope.settings.base import ReadSettings
from learnscope.settings.options import SelectOptions
from learnscope.settings.score import SelectSettings


def select_rows(
    scores: ScoreSource,
    out: str | Path | None = None,
    *,
    data: DataSource | None = None,
    **options: Unpack[SelectOptions],
) -> list[int]:
    """Select the rows with the highest `scores`, or with `harmful` the lowest.

    Args:
        out: A new file for them (or with `drop` for the others), in the format and order of `data`.
        data: The scored rows. The default is the file recorded in the scores' directory.
        options: The fields of `SelectSettings`, which are the command's flags.
    Returns:
        The selected row indices, in rank order.
    Raises:
        LearnscopeError: `data` does not match `scores`, a query was skipped, or `out` exists.
    """
    settings, stored = SelectSettings.parse(options), read_scores(scores)
    if (settings.top is None) == (settings.share is None):
        raise LearnscopeError("Pass exactly one of --top and --share.")
    if out is None:
        return _rank_rows(stored, settings)
    data = stored.resolve_source("data", data)
    read_settings = ReadSettings.from_config(stored.config or {"text_column": settings.text_column})
    records = list(read_records(data, get_header_columns(read_settings)))
    digest, data_name = compute_rows_digest(records), get_source_name(data)
    query_count, row_count = stored.values.shape
    if len(records) != row_count:
        raise LearnscopeError(
            f"The scores are {query_count} queries by {row_count} rows, and {data_name} has "
            f"{len(records)} rows."
        )
    if stored.inputs.get("data", digest) != digest:
        raise LearnscopeError(f"The rows of {data_name} are not those that were scored.")
    target, source = Path(out).expanduser(), data if isinstance(data, str | Path) else records
    check_export_format(source, target)
    selected = _rank_rows(stored, settings)
    if target.exists():
        raise LearnscopeError(f"{target} already exists. Choose another --out.")
    exported = set(range(row_count)) - set(selected) if settings.drop else set(selected)
    export_rows(source, exported, target, read_settings)
    return selected


def _rank_rows(stored: StoredScores, settings: SelectSettings) -> list[int]:
    """Return the top rows. A skipped query or row has only zeros, which must not be ranked."""
    query_count, row_count = stored.values.shape
    is_scored = stored.values.any(axis=1)
    for query in settings.query:
        if query >= query_count:
            raise LearnscopeError(f"--query {query} is outside the range 0 to {query_count - 1}.")
        if not is_scored[query]:
            raise LearnscopeError(
                f"Cannot rank rows by --query {query}: that query was skipped, or all of its "
                "scores are zero. Choose another query."
            )
    if not is_scored.any():
        raise LearnscopeError("Cannot rank rows: every query was skipped, or all scores are zero.")
    sign = -1.0 if settings.harmful else 1.0
    values = sign * stored.values[list(settings.query) or is_scored]
    row_scores = values.mean(0) if settings.combine == "mean" else values.max(0)
    # A single zero is an ordinary score, as in a vector of ranks.
    is_eligible = values.any(axis=0) | (np.count_nonzero(values) == values.size - 1)
    is_eligible[stored.skipped] = False
    count = settings.top or max(1, round((settings.share or 0) * row_count))
    if is_eligible.sum() < min(count, row_count):
        log.warning("Selecting %d rows, not %d: the rest have no scores.", is_eligible.sum(), count)
    return list_top_rows(row_scores, np.flatnonzero(is_eligible), count)
