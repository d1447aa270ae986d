"""Renders a template to a self-contained HTML file in which user text is escaped."""

import base64
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import jinja2

from learnscope.data.images import IMAGE_COLUMN, render_thumbnail
from learnscope.report.sections import Section
from learnscope.storage.run_directory import RunDirectory


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("learnscope.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["format_value"] = lambda v, spec: "n/a" if v is None else format(v, spec)
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    environment.globals["normalize_scores"] = _normalize_scores
    environment.globals["get_thumbnail"] = _get_thumbnail
    return environment


def render_page(template: str, **values: Any) -> str:
    return _get_environment().get_template(f"{template}.html").render(**values)


def _get_thumbnail(match: Any) -> bytes | None:
    """An image classifier's rows have their path as their text."""
    is_image = isinstance(match.record, Mapping) and match.record.get(IMAGE_COLUMN) == match.text
    return render_thumbnail(match.text) if is_image else None


def _normalize_scores(scores: Sequence[float]) -> list[float]:
    max_magnitude = max(map(abs, scores), default=0) or 1
    return [score / max_magnitude for score in scores]


def write_report(run: RunDirectory, results: Any, title: str, sections: Sequence[Section]) -> None:
    """Write `results`, an HTML report of `sections`, and a PNG file for each figure."""
    for figure in (figure for section in sections for figure in section.figures):
        run.write_bytes(f"figures/{figure.name}.png", figure.png)
    run.write_results(results, render_page("sections", title=title, sections=sections))
