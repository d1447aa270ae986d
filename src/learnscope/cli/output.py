"""Output to stdout: tables, or one JSON document."""

import sys
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import tyro

from learnscope.report.sections import Table
from learnscope.storage.serialization import to_json


@dataclass(frozen=True, kw_only=True)
class Command:
    IS_DISTRIBUTED: ClassVar[bool] = False
    """Whether the command runs on every rank under torchrun, or only on rank 0."""
    json: tyro.conf.FlagCreatePairsOff[bool] = False
    """Print one JSON document instead of tables."""
    argv: tyro.conf.Suppress[tuple[str, ...]] = ()

    def get_passed_options(self, settings_class: Any) -> dict[str, Any]:
        """Return the options whose flags were passed. Only they override stored settings."""
        flags = {argument.partition("=")[0].replace("-", "_") for argument in self.argv}
        options = settings_class.extract_options(self).items()
        return {name: value for name, value in options if flags & {f"__{name}", f"__no_{name}"}}


def format_terminal_text(value: Any, width: int | None = None) -> str:
    """Return `value` as one line of at most `width` characters, with control characters escaped."""
    text = "".join(
        ascii(character)[1:-1] if unicodedata.category(character) in ("Cc", "Cs") else character
        for character in " ".join(str(value)[: width and 4 * width].split())
    )
    return text if width is None or len(text) <= width else text[: width - 1] + "…"


def print_json(value: Any) -> None:
    print(to_json(value, indent=2))


def print_line(text: str = "") -> None:
    print(format_terminal_text(text))


def print_report_path(output_directory: Path | None) -> None:
    if output_directory:
        print_line(f"Report: {output_directory / 'report.html'}")


def print_tables(tables: Iterable[Table]) -> None:
    for table in tables:
        print_line(table.title)
        print_table(table.header, table.rows)


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table as RichTable
    from rich.text import Text

    table = RichTable(box=box.SIMPLE_HEAD, show_header=any(header), pad_edge=False)
    for name in header:
        table.add_column(Text(format_terminal_text(name)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(format_terminal_text(cell, 300)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 200).print(table)
