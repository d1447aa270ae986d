"""Parses a record by its schema: text, prompt and completion, chat, or token ids."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import compress
from typing import Any

import numpy as np

from learnscope.data.examples import IGNORE_INDEX
from learnscope.data.messages import (
    Messages,
    decode_messages,
    format_turn,
    parse_context,
    parse_messages,
)
from learnscope.data.readers import DataSource, get_source_name, normalize_column_name, read_records
from learnscope.data.values import (
    UnusableRowError,
    coerce_text,
    decode_json,
    get_column_value,
    is_blank,
    parse_list,
)
from learnscope.errors import LearnscopeError
from learnscope.settings.base import ReadSettings

_SCHEMA_HELP = (
    "A row is `text`, or `prompt` + `completion`, or chat `messages`, or `chosen` + `rejected`, or "
    "`input_ids` (+ `labels`), or for a classifier `text` (+ `text_pair`) + `label`. Name other "
    "columns with --text-column, --prompt-column, --completion-column, --messages-column or "
    "--label-column."
)
_SCHEMA_COLUMNS = ("input_ids", "messages", "completion", "text")  # in order of precedence
PROMPT_COLUMNS = ("prompt", "instruction", "question", "input", "context")
CHAT_COLUMNS = ("messages", "conversations", "conversation")
_SCHEMAS_BY_ALIAS = dict.fromkeys(CHAT_COLUMNS[1:], "messages")
_SCHEMAS_BY_ALIAS |= dict.fromkeys(("output", "response", "answer"), "completion")
_IDENTIFYING_COLUMNS = (
    *_SCHEMA_COLUMNS,
    *_SCHEMAS_BY_ALIAS,
    "chosen",
    "chosen_ids",
    "completion_ids",
)
REPLY_COLUMNS = ("completion", "completion_ids", *CHAT_COLUMNS, "output", "response")
_UNSPACED = "\u0e00-\u0eff\u3000-\u30ff\u3400-\u9fff"  # scripts without spaces between words
_MISSING_SPACE = re.compile(rf"([^\W\d_{_UNSPACED}]|[.,:;?!])[^\W_{_UNSPACED}]")


@dataclass(frozen=True)
class Row:
    text: str | None = None
    text_pair: str | None = None
    prompt: str | None = None
    completion: str | None = None
    messages: Messages | None = None
    first_scored_turn: int = 0
    unscored: tuple[tuple[int, int], ...] = ()
    """Character ranges of the completion to exclude from the loss, such as a tool's output."""
    input_ids: list[int] | None = None
    labels: list[int] | None = None
    sequence_lengths: Sequence[int] = ()
    """The lengths of the examples that are packed into `input_ids`."""
    label: Any = None
    template_arguments: Mapping[str, Any] = field(default_factory=dict)

    def to_chat(self) -> "Row":
        """Return a prompt and completion as two turns, and any other row unchanged."""
        if self.completion is None:
            return self
        reply = {"role": "assistant", "content": self.completion}
        messages = [{"role": "user", "content": self.prompt or ""}, reply]
        return replace(self, prompt=None, completion=None, messages=messages, first_scored_turn=1)

    def add_separator(self) -> "Row":
        """Insert the space that a table drops from the start of a completion."""
        if not _MISSING_SPACE.fullmatch((self.prompt or "")[-1:] + (self.completion or "")[:1]):
            return self
        return replace(self, completion=f" {self.completion}")

    def format_text(self) -> str:
        """Return the text that reports show, which is empty for token ids."""
        if self.messages is not None:
            return "\n".join(f"{turn['role']}: {format_turn(turn)}" for turn in self.messages)
        if self.completion is not None:
            return (self.prompt or "") + self.completion
        return "\n".join(filter(None, (self.text, self.text_pair)))


def has_separator(prompt: str, completion: str) -> bool:
    return not prompt or prompt[-1].isspace() or completion[:1].isspace()


def is_conversational(record: Any, options: Mapping[str, Any] | None = None) -> bool:
    renamed = (value for key, value in (options or {}).items() if key.endswith("_column"))
    names = (*CHAT_COLUMNS, "prompt", "completion", "chosen", *renamed)
    return any(isinstance(decode_messages(get_column_value(record, n)), list) for n in names)


def get_renamed_columns(settings: ReadSettings) -> dict[str, str]:
    """Map each standard column name whose flag is set to the user's name."""
    return {
        field.name.removesuffix("_column"): normalize_column_name(name)
        for field in fields(ReadSettings)
        if field.name.endswith("_column") and (name := getattr(settings, field.name))
    }


def get_header_columns(settings: ReadSettings) -> set[str]:
    """Return the column names that identify a table's header line."""
    return {*_IDENTIFYING_COLUMNS, "prompt", *get_renamed_columns(settings).values()}


def read_rows(
    source: DataSource, settings: ReadSettings, strict: bool = True, columns: Sequence[str] = ()
) -> Iterator[Any]:
    """Stream records, and raise if the first one has no known schema.

    Without `strict`, a renamed column may be absent: queries need not use the data's names.
    """
    renamed = get_renamed_columns(settings)
    expected = {*_IDENTIFYING_COLUMNS, *columns, *(renamed.get(n, n) for n in _SCHEMA_COLUMNS)}
    is_checked = False
    for record in read_records(source, {*get_header_columns(settings), *columns}):
        if not is_checked and isinstance(record, Mapping) and record:
            is_checked, present = True, set(map(normalize_column_name, record))
            details = f"The columns of {get_source_name(source)} are {', '.join(map(str, record))}"
            if strict and (missing := set(renamed.values()) - present):
                raise LearnscopeError(f"There is no column `{missing.pop()}`. {details}.")
            if not present & expected:
                raise LearnscopeError(f"{details}. {_SCHEMA_HELP}")
            if not present & set(columns) and _lacks_prompt_column(record, settings):
                raise LearnscopeError(
                    f"{details}, and none is known as the prompt. Name it with --prompt-column, or "
                    "pass --text-column to score the completion without one."
                )
        yield record


def _lacks_prompt_column(record: Mapping[str, Any], settings: ReadSettings) -> bool:
    """Return whether a completion has no prompt, though another column has text."""
    try:
        schema, values = _select_schema(record, settings)
    except UnusableRowError:
        return False
    names = {*map(normalize_column_name, record), *values}
    if schema != "completion" or names & set(PROMPT_COLUMNS) or settings.loss_mask == "text":
        return False
    texts = (v for name, v in values.items() if isinstance(v, str) and name not in ("id", "label"))
    return any(text != values["completion"] for text in texts)


def parse_row(record: Any, settings: ReadSettings) -> Row:
    if isinstance(record, str):
        record = {"text": record}
    if record is None:
        raise UnusableRowError("it is null")
    if not isinstance(record, Mapping):
        raise UnusableRowError("it is not an object or a string")
    schema, values = _select_schema(record, settings)
    match schema:
        case "input_ids":
            row = _parse_token_row(values, settings)
        case "messages":
            turns = parse_messages(values["messages"], settings.loss_mask != "text")
            has_system = turns[:1] and turns[0]["role"] == "system"
            row = Row(messages=turns if has_system else parse_context(values) + turns)
        case "completion":
            row = _parse_completion_row(values, settings)
        case "text":
            text, pair = coerce_text(values["text"]), values.get("text_pair")
            row = Row(text, None if pair is None else coerce_text(pair))
        case _ if "prompt" in values:
            raise UnusableRowError("its completion is empty")
        case _:
            raise UnusableRowError("it is empty")
    arguments = {} if settings.loss_mask == "text" else _parse_template_arguments(values, settings)
    label = values.get("label", values.get("labels"))
    return replace(row, label=label, template_arguments=arguments)


def _select_schema(
    record: Mapping[str, Any], settings: ReadSettings
) -> tuple[str | None, dict[str, Any]]:
    """Return the schema's name, and the values that are not blank under their standard names."""
    values = {normalize_column_name(name): value for name, value in record.items()}
    columns = get_renamed_columns(settings)
    renamed = {standard: values[name] for standard, name in columns.items() if name in values}
    present = {*values, *renamed}
    # Alpaca's `text` repeats its other columns in one string.
    is_alpaca = (
        settings.loss_mask == "assistant"
        and "text" not in renamed
        and {"instruction", "output"} <= present
    )
    has_standard_schema = bool(present & {*_SCHEMA_COLUMNS} - ({"text"} if is_alpaca else set()))
    values = {name: value for name, value in (values | renamed).items() if not is_blank(value)}
    schemas = [name for name in _SCHEMA_COLUMNS if name in renamed] or _SCHEMA_COLUMNS
    is_trainer_row = has_standard_schema and bool({"prompt", "messages"} & set(values))
    if settings.loss_mask == "text" or (settings.loss_mask != "assistant" and is_trainer_row):
        values = {name: v for name, v in values.items() if name not in ("system", "history")}
    if settings.loss_mask != "text":
        values |= _resolve_aliases(values, columns, has_standard_schema)
    return next((name for name in schemas if name in values), None), values


def _resolve_aliases(
    values: dict[str, Any], columns: dict[str, str], has_standard_schema: bool
) -> dict[str, Any]:
    """Return the standard columns of rows in the Alpaca, Dolly, ShareGPT and TRL layouts."""
    resolved: dict[str, Any] = {}
    if "completion_ids" in values and "input_ids" not in values:
        ids = [parse_list(values.get(name, []), name) for name in ("prompt_ids", "completion_ids")]
        return {"input_ids": ids[0] + ids[1], "labels": [IGNORE_INDEX] * len(ids[0]) + ids[1]}
    for alias, schema in () if has_standard_schema else _SCHEMAS_BY_ALIAS.items():
        if alias in values:
            resolved.setdefault(schema, values[alias])
    prompt, text = values.get("prompt"), values.get("text")
    is_plain_text = {"completion", "label", "labels"} & set(values) or "text" in columns
    if isinstance(prompt, str) and isinstance(text, str) and not is_plain_text:
        resolved["completion"] = text.removeprefix(prompt) or text
    if "system_prompt" in values and not has_standard_schema:
        resolved["system"] = values.get("system", values["system_prompt"])
    is_completion = "completion" in (values | resolved)
    if is_completion and (prompt is None or columns.get("prompt") in PROMPT_COLUMNS[1:3]):
        used = columns.get("completion")
        texts = [coerce_text(values[n]) for n in PROMPT_COLUMNS[1:] if n in values and n != used]
        resolved |= {"prompt": "\n\n".join(texts)} if texts else {}
    elif is_completion and isinstance(prompt, str) and not has_standard_schema:
        texts = [coerce_text(values[name]) for name in ("input", "context") if name in values]
        resolved["prompt"] = "\n\n".join([prompt, *texts])
    return resolved


def _parse_template_arguments(values: dict[str, Any], settings: ReadSettings) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for value in (settings.chat_template_kwargs or "{}", values.get("chat_template_kwargs", {})):
        if not isinstance(decoded := decode_json(value), Mapping):
            raise UnusableRowError("its `chat_template_kwargs` is not a JSON object")
        arguments |= {name: item for name, item in decoded.items() if item is not None}
    if "tools" in values:
        arguments["tools"] = [*map(decode_json, parse_list(values["tools"], "tools"))] or None
    return arguments


def _parse_token_row(values: dict[str, Any], settings: ReadSettings) -> Row:
    ids, labels = parse_list(values["input_ids"], "input_ids"), values.get("labels", 0)
    is_json_list = isinstance(labels, str) and labels.lstrip().startswith("[")
    labels = parse_list(labels, "labels") if is_json_list or np.ndim(labels) else None
    if not all(type(token) is int for token in ids):
        raise UnusableRowError("its `input_ids` are not all integers")

    def parse_mask(name: str) -> list[Any]:
        if len(mask := parse_list(values[name], name)) != len(ids):
            raise UnusableRowError(f"its `{name}` and `input_ids` differ in length")
        return mask

    ignored = {
        "all": ("completion_mask",),
        "text": ("completion_mask", "assistant_masks", "seq_lengths"),
    }
    values = {n: v for n, v in values.items() if n not in ignored.get(settings.loss_mask, ())}
    for name in {"completion_mask", "assistant_masks"} & set(values):
        if len(labels := labels or ids) == len(ids):
            labels = np.where(parse_mask(name), labels, IGNORE_INDEX).tolist()
    if "attention_mask" in values:
        mask = parse_mask("attention_mask")
        if labels and len(labels) == len(ids):
            labels = list(compress(labels, mask))
        ids = list(compress(ids, mask))
    lengths = parse_list(values.get("seq_lengths", [len(ids)]), "seq_lengths")
    if not all(type(n) is int and n >= 0 for n in lengths) or sum(lengths) != len(ids):
        raise UnusableRowError("its `seq_lengths` do not sum to the length of its `input_ids`")
    return Row(input_ids=ids, labels=labels, sequence_lengths=lengths)


def _parse_completion_row(values: dict[str, Any], settings: ReadSettings) -> Row:
    prompt, completion = values.get("prompt", ""), values["completion"]
    if is_current := settings.loss_mask != "text":
        prompt, completion = decode_messages(prompt), decode_messages(completion)
    turns, text = (
        parse_context(values),
        None if isinstance(completion, list) else coerce_text(completion),
    )
    unscored = _parse_ranges(values.get("unscored", []), text)
    if text is not None and not turns and not isinstance(prompt, list):
        return Row(prompt=coerce_text(prompt), completion=text, unscored=unscored)
    prompt = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
    turns += parse_messages(prompt, is_current)
    replies = parse_messages(
        completion if text is None else [{"role": "assistant", "content": text}], is_current
    )
    # Replies in an Alpaca `history` are trained on.
    return Row(
        messages=turns + replies,
        first_scored_turn=0 if "history" in values else len(turns),
        unscored=unscored,
    )


def _parse_ranges(value: Any, completion: str | None) -> tuple[tuple[int, int], ...]:
    ranges = [parse_list(pair, "unscored") for pair in parse_list(value, "unscored")]
    for pair in ranges:
        is_integer_pair = [type(bound) for bound in pair] == [int, int]
        if not (is_integer_pair and completion and 0 <= pair[0] <= pair[1] <= len(completion)):
            raise UnusableRowError(
                f"{pair} in its `unscored` is not a [start, end] within its completion"
            )
    return tuple(sorted((start, end) for start, end in ranges))
