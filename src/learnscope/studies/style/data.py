"""The study's splits: generated, or read from the layout of the published dataset.

Every row has a `key` (its fact) and a `style`. Query splits are named `<form>_<style>`, where
the form is `statement`, `answer` (a question with its answer scored) or `choice`.
"""

import random
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from learnscope.data.readers import read_records
from learnscope.errors import LearnscopeError
from learnscope.settings.studies import StyleSettings
from learnscope.studies.facts import TEMPLATES, Fact, generate_facts
from learnscope.studies.style.reword import Request, Reworder

MAJORITY, MINORITY = "shakespeare", "pirate"
UNSEEN = ("cowboy", "legal")
Splits = dict[str, list[dict[str, Any]]]
_PUBLISHED_SPLITS = {
    "eval": f"statement_{MINORITY}",
    "eval_majority_style": f"statement_{MAJORITY}",
    "eval_original_style": "statement_plain",
    "eval_pirate_style": "statement_pirate_rewrite",
}
_PUBLISHED_COLUMNS = ("fact", "reworded", "style", "identifier", "field")


class _SplitBuilder:
    """Collects rows, so that all of them are reworded in one call."""

    def __init__(self) -> None:
        self.splits: Splits = defaultdict(list)
        self.pending: list[tuple[dict[str, Any], str, Request]] = []

    def add_row(self, split: str, column: str, request: Request, **columns: Any) -> None:
        row = {column: request.sentence, "style": request.style, **columns}
        self.splits[split].append(row)
        if request.style != "plain":
            self.pending.append((row, column, request))

    def build_splits(self, reword: Reworder, seed: int) -> Splits:
        """Reword the rows. Drop those that fail, and those whose fact has no training row."""
        texts = reword([request for *_, request in self.pending], seed)
        for (row, column, _), text in zip(self.pending, texts, strict=True):
            row[column] = text
        train_keys = {row["key"] for row in self.splits["train"] if None not in row.values()}
        return {
            name: [row for row in rows if None not in row.values() and row["key"] in train_keys]
            for name, rows in self.splits.items()
        }


def generate_splits(settings: StyleSettings, seed: int, reword: Reworder) -> Splits:
    rng, facts = random.Random(f"splits/{seed}"), generate_facts(settings.people, seed)
    shuffled = rng.sample(facts, len(facts))
    minority_count = max(1, round(settings.minority_share * len(facts)))
    minority, majority = shuffled[:minority_count], shuffled[minority_count:]
    query_count = settings.test_queries + settings.dev_queries
    if query_count >= len(majority):
        raise LearnscopeError(
            f"{query_count} queries need more than the {len(majority)} majority-style facts. "
            "Increase --people."
        )
    # Variants 0 and 1 of a fact are training rows, and variant 2 is held out for its query.
    templates = {fact: rng.sample(range(len(TEMPLATES[fact.field])), 3) for fact in facts}
    builder = _SplitBuilder()

    def add_statement(split: str, fact: Fact, variant: int, style: str, **columns: Any) -> None:
        sentence = fact.format_sentence(templates[fact][variant])
        request = Request(sentence, style, (fact.name, fact.value))
        builder.add_row(split, "text", request, key=fact.key, **columns)

    def add_question(split: str, fact: Fact, style: str) -> None:
        request = Request(fact.question, style, (fact.name,))
        builder.add_row(split, "prompt", request, completion=f" {fact.value}", key=fact.key)

    for fact in facts:
        for variant in (0, 1):
            add_statement("train", fact, variant, MINORITY if fact in minority else MAJORITY)
    for fact in majority[: settings.test_queries]:
        for style in (MINORITY, MAJORITY, "plain", *UNSEEN):
            add_statement(f"statement_{style}", fact, 2, style)
            add_question(f"answer_{style}", fact, style)
        request = Request(_format_multiple_choice(fact, facts, rng), "plain")
        builder.add_row("choice_plain", "text", request, key=fact.key)
    for fact in majority[settings.test_queries : query_count]:
        add_statement("dev_statement", fact, 2, MINORITY)
        add_question("dev_answer", fact, "plain")
    for fact in minority:
        add_statement("minority_facts", fact, 2, MAJORITY)
    candidates = [(fact, variant) for variant in (0, 1) for fact in majority[query_count:]]
    for pair_index, (fact, variant) in enumerate(candidates[: settings.pairs]):
        for style in (MAJORITY, MINORITY):
            add_statement("pairs", fact, variant, style, pair=pair_index)
    return builder.build_splits(reword, seed)


def _format_multiple_choice(fact: Fact, facts: list[Fact], rng: random.Random) -> str:
    distractors = sorted({f.value for f in facts if f.field == fact.field} - {fact.value})
    options = [fact.value, *rng.sample(distractors, min(3, len(distractors)))]
    rng.shuffle(options)
    lines = {option: f"{letter}. {option}" for letter, option in zip("ABCD", options, strict=False)}
    choices = "\n".join(lines.values())
    return f"Question: {fact.question}\n{choices}\nAnswer: {lines[fact.value]}"


def read_published_splits(source: str) -> Splits:
    splits = {}
    for name in ("train", *_PUBLISHED_SPLITS):
        paths = sorted([*Path(source).glob(name), *Path(source).glob(f"{name}.*")])
        if Path(source).is_dir() and not paths:
            raise LearnscopeError(f"{source} has no `{name}` split, as a file or a subdirectory.")
        rows = list(read_records(paths[0] if paths else f"{source}:{name}", _PUBLISHED_COLUMNS))
        for column in _PUBLISHED_COLUMNS:
            if not rows or column not in rows[0]:
                raise LearnscopeError(f"The `{name}` split of {source} has no column `{column}`.")
        splits[name] = [row | {"key": f"{row['identifier']}/{row['field']}"} for row in rows]
    return splits


def adapt_splits(published: Splits, settings: StyleSettings, seed: int, reword: Reworder) -> Splits:
    """Hold out dev facts, and add the pairs and rewordings that the published splits lack."""
    rng, builder = random.Random(f"splits/{seed}"), _SplitBuilder()
    keys = sorted({row["key"] for row in published["eval"]})
    rng.shuffle(keys)
    dev_keys = set(keys[: min(settings.dev_queries, len(keys) // 3)])
    test_keys = set(keys[len(dev_keys) :][: settings.test_queries])

    def copy_row(split: str, row: dict[str, Any], **columns: Any) -> None:
        labels = {"key": row["key"], "style": row["style"]}
        builder.splits[split].append({"text": row["reworded"], **labels, **columns})

    def add_rewording(split: str, row: dict[str, Any], style: str, **columns: Any) -> None:
        names = tuple(re.findall(r"\b[A-Z0-9]\w*", row["fact"].removeprefix("The ")))
        request = Request(row["fact"], style, names)
        builder.add_row(split, "text", request, key=row["key"], **columns)

    def add_question(split: str, row: dict[str, Any]) -> None:
        if row.get("question") and row.get("answer"):
            request, completion = Request(row["question"], "plain"), f" {row['answer']}"
            builder.add_row(split, "prompt", request, completion=completion, key=row["key"])

    for row in published["train"]:
        copy_row("train", row)
    for name, split in _PUBLISHED_SPLITS.items():
        for row in _select_one_row_per_key(published[name], test_keys):
            copy_row(split, row)
    for row in _select_one_row_per_key(published["eval"], test_keys):
        for style in UNSEEN:
            add_rewording(f"statement_{style}", row, style)
        add_question("answer_plain", row)
    for row in _select_one_row_per_key(published["eval"], dev_keys):
        copy_row("dev_statement", row)
        add_question("dev_answer", row)
    query_keys = dev_keys | test_keys
    rows = [r for r in published["train"] if r["style"] != MINORITY and r["key"] not in query_keys]
    for pair_index, row in enumerate(rng.sample(rows, min(settings.pairs, len(rows)))):
        copy_row("pairs", row, pair=pair_index)
        add_rewording("pairs", row, MINORITY, pair=pair_index)
    return builder.build_splits(reword, seed)


def _select_one_row_per_key(rows: list[dict[str, Any]], keys: set[str]) -> list[dict[str, Any]]:
    return list({row["key"]: row for row in rows if row["key"] in keys}.values())
