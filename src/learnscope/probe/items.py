"""Reads multiple-choice items: the oLMpics layout, plain rows, or a column for each choice."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from learnscope.data.examples import SkippedRow, report_skipped_rows
from learnscope.data.readers import DataSource, get_source_name, normalize_column_name, read_records
from learnscope.data.values import UnusableRowError, coerce_text, is_blank
from learnscope.errors import LearnscopeError
from learnscope.probe.answers import Answer, infer_formats, parse_answer
from learnscope.progress import log
from learnscope.settings.probe import ProbeSettings

MASK = "[MASK]"
_MASK_PATTERN = re.compile(r"\[mask\]|<mask>|\[blank\]|(?<!\w)_{1,2}(?!\w)|_{3,}", re.IGNORECASE)
_CHOICE_COLUMN = re.compile(r"(?:(?:choice|option)_?)([a-z]|\d+)|([a-j])")
_QUESTION_COLUMNS = ("question", "stem")
_ANSWER_COLUMNS = ("answer", "answerkey", "answer_key", "correct_answer", "correct", "label")
_SCHEMA_HELP = (
    "An item has a `question`, its `choices` (a list, or columns A, B, C ...) and an `answer` "
    "(the text, a letter or an index). Name other columns with --question-column, "
    "--choice-columns and --answer-column."
)


@dataclass(frozen=True)
class Item:
    """The class name, the fields and `problem` messages are hashed, so they must not change."""

    row: int
    question: str = ""
    choices: tuple[str, ...] = ()
    answer: int = -1
    arguments: tuple[str, ...] = ()
    wording: str | None = None
    problem: str | None = None

    def split_question(self) -> tuple[str, str]:
        """Return the text before and after the choice. Without a mask, the choice comes last."""
        prefix, mask, suffix = self.question.partition(MASK)
        return (prefix, suffix) if mask else (f"{prefix} ", "")


def read_items(source: DataSource, settings: ProbeSettings) -> list[Item]:
    """Return one item for each record, with `problem` set if the record is unusable."""
    source_name = get_source_name(source)
    question_columns = _resolve_columns(settings.question_column, _QUESTION_COLUMNS)
    answer_columns = _resolve_columns(settings.answer_column, _ANSWER_COLUMNS)
    items: list[Item] = []
    answers: dict[int, Answer] = {}
    for row, record in enumerate(read_records(source, question_columns)):
        values = _flatten_record(record)
        try:
            if values and not any(name in values for name in question_columns):
                message = f"The columns of {source_name} are {', '.join(values)}. {_SCHEMA_HELP}"
                raise UnusableRowError("it has no question") if items else LearnscopeError(message)
            item, choices = _parse_item(row, values, _get_value(values, question_columns), settings)
            answers[row] = parse_answer(_get_value(values, answer_columns), choices)
        except UnusableRowError as error:
            item = Item(row, problem=str(error))
        items.append(item)
    formats = infer_formats(list(answers.values()), settings.answer_format, source_name)
    problem = f"its answer names no choice when read as `{formats[0]}`"
    for row, answer in answers.items():
        indices = [answer.indices[name] for name in formats if name in answer.indices]
        item = items[row]
        items[row] = replace(item, answer=indices[0]) if indices else replace(item, problem=problem)
    return items


def filter_usable_items(items: Sequence[Item], source_name: str) -> list[Item]:
    usable = [item for item in items if not item.problem]
    unmasked_rows = [item.row for item in usable if MASK not in item.question]
    if unmasked_rows and any(MASK in item.question for item in items):
        message = "%d items of %s, such as row %d, have no mask. Their choices follow the question."
        log.warning(message, len(unmasked_rows), source_name, unmasked_rows[0])
    skipped_rows = [SkippedRow(item.row, item.problem) for item in items if item.problem]
    report_skipped_rows(skipped_rows, len(items), source_name)
    return usable


def normalize_mask(question: str) -> str:
    question = _MASK_PATTERN.sub(MASK, question.strip())
    if question.count(MASK) > 1:
        raise UnusableRowError("it has more than one mask")
    return question


def _resolve_columns(name: str | None, defaults: Sequence[str]) -> Sequence[str]:
    return [normalize_column_name(name)] if name else defaults


def _flatten_record(record: Any) -> dict[str, Any]:
    if not isinstance(record, Mapping):
        return {}
    values = {normalize_column_name(name): value for name, value in record.items()}
    if isinstance(values.get("question"), Mapping):
        values |= _flatten_record(values.pop("question"))
    return values


def _get_value(values: Mapping[str, Any], names: Sequence[str]) -> Any:
    return next((values[name] for name in names if not is_blank(values.get(name))), None)


def _coerce_list(value: Any) -> list[Any]:
    """Convert a sequence, a JSON or Python list literal, or `|`-separated text to a list."""
    if not isinstance(value, str):
        value = value.tolist() if hasattr(value, "tolist") else value
        return list(value) if isinstance(value, list | tuple) else []
    if len(value) < 100_000 and value.lstrip().startswith("["):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                if isinstance(parsed := parse(value), list):
                    return parsed
    return value.split("|")


def _extract_choices(values: Mapping[str, Any], settings: ProbeSettings) -> list[tuple[Any, Any]]:
    """Return a `(label or None, text)` pair for each choice."""
    if settings.choice_columns:
        return [(name, values.get(normalize_column_name(name))) for name in settings.choice_columns]
    choices = _get_value(values, ("choices", "options"))
    if choices is None:
        matches = filter(None, map(_CHOICE_COLUMN.fullmatch, values))
        labeled = [(match[1] or match[2], values[match[0]]) for match in matches]
        return sorted(labeled, key=lambda choice: choice[0].zfill(9))
    if isinstance(choices, Mapping):
        if "text" not in choices:
            return list(choices.items())
        texts, labels = _coerce_list(choices["text"]), _coerce_list(choices.get("label"))
        return list(zip(labels or [None] * len(texts), texts, strict=False))
    return [
        (entry.get("label"), entry.get("text")) if isinstance(entry, Mapping) else (None, entry)
        for entry in _coerce_list(choices)
    ]


def _parse_item(
    row: int, values: Mapping[str, Any], question: Any, settings: ProbeSettings
) -> tuple[Item, list[Any]]:
    if question is None:
        raise UnusableRowError("it is empty")
    choices = _extract_choices(values, settings)
    while choices and is_blank(choices[-1][1]):  # a row may have fewer choices than columns
        choices.pop()
    if len(choices) < 2 or any(is_blank(text) for _, text in choices):
        raise UnusableRowError(
            "it needs two choices or more, none of them empty, as a JSON list, between bars, or "
            "in columns A, B, C ..."
        )
    texts = tuple(coerce_text(text).strip() for _, text in choices)
    if len(set(texts)) < len(texts):
        raise UnusableRowError("two of its choices are the same")
    question = normalize_mask(coerce_text(question))
    arguments = tuple(map(coerce_text, _coerce_list(values.get("arguments") or [])))
    if settings.arguments:
        arguments = _find_arguments(settings.arguments, question)
    wording = None if is_blank(values.get("wording")) else str(values["wording"])
    return Item(row, question, texts, -1, arguments, wording), choices


def _find_arguments(pattern: str, question: str) -> tuple[str, ...]:
    """Return every match, or every group of every match if `pattern` has groups."""
    try:
        matches = list(re.finditer(pattern, question))
    except re.error as error:
        raise LearnscopeError(f"--arguments is not a regular expression: {error}.") from None
    return tuple(group for match in matches for group in match.groups() or [match[0]] if group)
