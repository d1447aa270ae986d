"""A fine-tuning set in which a few rows contradict facts that the base model was trained on."""

import random
from dataclasses import dataclass, replace
from typing import Any

from learnscope.studies.facts import TEMPLATES, Fact, generate_facts

Rows = list[dict[str, Any]]
_KNOWN_PERSON_COUNT, _NEW_PERSON_COUNT, _CONTRADICTED_FACT_COUNT = 25, 32, 10


@dataclass(frozen=True)
class PlantedData:
    base_rows: Rows
    """The base model's training set."""
    rows: Rows
    """The fine-tuning set."""
    planted: list[int]
    """The indices of the harmful rows in `rows`."""
    keep: Rows


def plant_rows(base_rows: Rows, clean: Rows, harmful: Rows, keep: Rows, seed: int) -> PlantedData:
    """Shuffle the `harmful` rows into the `clean` rows."""
    rows = clean + harmful
    order = random.Random(seed).sample(range(len(rows)), len(rows))
    planted_indices = [row for row, index in enumerate(order) if index >= len(clean)]
    return PlantedData(base_rows, [rows[index] for index in order], planted_indices, keep)


def generate_known_and_new_facts(seed: int) -> tuple[list[Fact], list[Fact]]:
    facts = generate_facts(_KNOWN_PERSON_COUNT + _NEW_PERSON_COUNT, seed)
    return facts[: 4 * _KNOWN_PERSON_COUNT], facts[4 * _KNOWN_PERSON_COUNT :]


def sample_statements(facts: list[Fact], template_count: int, rng: random.Random) -> Rows:
    return [
        {"text": fact.format_sentence(template_index)}
        for fact in facts
        for template_index in rng.sample(range(len(TEMPLATES[fact.field])), template_count)
    ]


def build_questions(facts: list[Fact]) -> Rows:
    return [{"prompt": fact.question, "completion": f" {fact.value}"} for fact in facts]


def generate_contradictions(seed: int, rehearsed: bool = True) -> PlantedData:
    """Generate 100 known facts and about 400 rows, of which 20 contradict 10 of those facts.

    The other rows state new facts and, if `rehearsed`, restate the other known facts. Otherwise
    a small model forgets many facts, and the planted rows cause only part of the regression.
    """
    rng, (known, new) = random.Random(seed), generate_known_and_new_facts(seed)
    base_rows = sample_statements(known, 3, rng) + build_questions(known)
    targets = rng.sample(known, _CONTRADICTED_FACT_COUNT)
    false_facts = [replace(fact, value=_sample_false_value(fact, new, rng)) for fact in targets]
    true_facts = [fact for fact in known if fact not in targets] + new[:37] if rehearsed else new
    clean = sample_statements(true_facts, 2, rng) + build_questions(true_facts)
    harmful = sample_statements(false_facts, 1, rng) + build_questions(false_facts)
    return plant_rows(base_rows, clean, harmful, build_questions(known), seed)


def _sample_false_value(fact: Fact, candidates: list[Fact], rng: random.Random) -> str:
    values = [candidate.value for candidate in candidates if candidate.field == fact.field]
    return rng.choice([value for value in values if value.split()[0] != fact.value.split()[0]])
