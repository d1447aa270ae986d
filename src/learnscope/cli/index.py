"""`learnscope index` and `learnscope search`"""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tyro

import learnscope
from learnscope.cli.inputs import DatasetArguments
from learnscope.cli.output import (
    Command,
    format_terminal_text,
    print_json,
    print_line,
    print_report_path,
    print_table,
)
from learnscope.errors import LearnscopeError
from learnscope.settings.index import IndexSettings, SearchSettings

if TYPE_CHECKING:
    from learnscope.influence.results import Match, SearchResult


@dataclass(frozen=True, kw_only=True)
class Index(Command, IndexSettings, DatasetArguments):
    """Index the gradient of every training row."""

    IS_DISTRIBUTED = True

    def execute(self) -> None:
        options = self.get_passed_options(IndexSettings)
        summary = learnscope.build_index(self.model, self.data, self.out, **options).summary
        assert summary is not None
        if self.json:
            return print_json(summary)
        table_rows = [
            ("Index", self.out),
            ("Rows", f"{summary.rows:,} ({summary.added:,} new, {len(summary.skipped)} skipped)"),
            ("Layers", f"{summary.layers}, with {summary.covered_share:.1%} of the parameters"),
            ("Sketch", f"{summary.projection_dim} x {summary.projection_dim} per layer"),
            ("Precision", summary.precision),
            ("Size", f"{summary.bytes / 1e6:,.1f} MB"),
        ]
        if summary.tokens:
            table_rows.append(("Speed", f"{summary.tokens / summary.seconds:,.0f} tokens/s"))
        return print_table(("", ""), table_rows)


@dataclass(frozen=True, kw_only=True)
class _SearchArguments:
    index: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="DIR")]
    """A directory written by `learnscope index`."""
    text: str | None = None
    """One query."""
    answer: str | None = None
    """The completion to score, with --text as its prompt. For a classifier, the label."""
    queries: str | None = None
    """A file of queries, in any format and schema that --data accepts."""
    self_influence: bool = False
    """Instead of a query, list the rows with the highest self-influence."""
    out: Path | None = None
    """The output directory, for results.json and a report with a token heatmap for each match."""
    model: str | None = None
    """The path of the index's model, if it has moved."""
    device: str | None = None
    """The device for the model. The default is a GPU if there is one."""


@dataclass(frozen=True, kw_only=True)
class Search(Command, SearchSettings, _SearchArguments):
    """Find the training rows that most influence a query."""

    def execute(self) -> None:
        if (self.text is not None) + (self.queries is not None) + self.self_influence != 1:
            raise LearnscopeError("Pass exactly one of --text, --queries and --self-influence.")
        if self.answer is not None and self.text is None:
            raise LearnscopeError("--answer requires --text, which is its prompt.")
        index = learnscope.open_index(self.index, self.model, device=self.device)
        options = SearchSettings.extract_options(self)
        if self.self_influence:
            result = index.most_self_influential(out=self.out, **options)
        else:
            queries = Path(self.queries) if self.queries else self.text or ""
            result = index.search(queries, answer=self.answer, out=self.out, **options)
        if self.json:
            return print_json(result)
        print_search(result, explain=self.explain)
        return print_report_path(self.out)


def print_search(result: "SearchResult", explain: bool = False) -> None:
    for query in result.queries:
        print_line(f"Query: {format_terminal_text(query.text, 300)}")
        if query.problem:
            print_line(f"Not scored: {query.problem}.")
            continue
        header = ("Row", "Score", "Text", *(("Tokens", "Module", "Head") if explain else ()))
        print_table(header, [_format_match(match)[: len(header)] for match in query.matches])
    print_line(f"Scores: {result.score}.")
    if result.metrics:
        metrics = [(name, f"{value:.3f}") for name, value in result.metrics.items()]
        print_table(("Metric", "Value (95% interval)"), metrics)


def _format_match(match: "Match") -> list[str]:
    text = ("[duplicate] " if match.duplicate else "") + match.text
    cells = [str(match.row), f"{match.score:+.4g}", text]
    if explanation := match.explanation:
        heads = [
            (f"{name} #{head}", score)
            for name, scores in explanation.heads.items()
            for head, score in enumerate(scores)
        ]
        tokens = list(zip(explanation.tokens, explanation.token_scores, strict=True))
        for terms, count in ((tokens, 3), (list(explanation.modules.items()), 1), (heads, 1)):
            largest_terms = sorted(terms, key=lambda term: -term[1] * match.score)[:count]
            cells.append(", ".join(name.strip() for name, _ in largest_terms))
    return cells
