"""The eight tasks: their file names, argument patterns and keywords."""

import os
import random
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path
from typing import Any

from learnscope.data.readers import DataSource
from learnscope.errors import LearnscopeError, summarize_error
from learnscope.progress import log

HUB_DATASET = "KevinZ/oLMpics"
AGE_WORDINGS = (
    "A {0} year old person is [MASK] than me in age, If I am a {1} year old person.",
    "A {0} year old person is [MASK] than a {1} year old person.",
)


@dataclass(frozen=True)
class Task:
    title: str
    stem: str
    hub_directory: str
    arguments: str
    keywords: tuple[str, ...]


TASKS = {
    "age": Task(
        "Age comparison",
        "number_comparison_age_compare_masked",
        "Age_Comparison",
        r"\d+",
        ("age", "than"),
    ),
    "size": Task(
        "Object size",
        "size_comparison",
        "Object_Comparison",
        r"size of an? (.+?) (?:is|\.)",
        ("size", "than"),
    ),
    "antonym": Task(
        "Antonym negation",
        "antonym_synonym_negation",
        "Antonym_Negation",
        r"(\w+) ?[,.]",
        ("was", "really"),
    ),
    "always-never": Task(
        "Always-never",
        "coffee_cats_quantifiers",
        "Always_Never",
        r"(\w+) \[MASK\].* (\w+) ?\.",
        ("has", "contains", "is"),
    ),
    "taxonomy": Task(
        "Taxonomy conjunction",
        "hypernym_conjunction",
        "Taxonomy_Conjunction",
        r"^An? (.+) and an? (.+) are both",
        ("both", "type"),
    ),
    "multi-hop": Task(
        "Multi-hop comparison",
        "compositional_comparison",
        "Multihop_Composition",
        r"\d+",
        ("comparing", "oldest"),
    ),
    "property": Task(
        "Property conjunction",
        "conjunction_filt4",
        "Property_Conjunction",
        r"(\w+)(?= and |\W*$)",
        ("and", "related", "located", "used"),
    ),
    "encyclopedic": Task(
        "Encyclopedic composition",
        "composition_v2",
        "Encyclopedic_Composition",
        r"(?:band where|played in|company that) (.+?)(?: played| established|\?)",
        ("band", "spouse", "actor", "headquarters", "company"),
    ),
}


def load_task(name: str, directory: str | None) -> tuple[DataSource, DataSource]:
    """Return the training and dev items. The data has no license, so it is not bundled."""
    task = TASKS[name]
    root = Path(directory or Path(os.environ.get("LEARNSCOPE_DATA", "")) / "olmpics")
    for patterns in (
        (f"{task.stem}_train.*", f"{task.stem}_dev.*"),
        (f"{task.hub_directory}/train.*", f"{task.hub_directory}/test.*"),
    ):
        train, dev = (min(root.glob(pattern), default=None) for pattern in patterns)
        if train and dev:
            return train, dev
    if directory:
        raise LearnscopeError(f"--data {directory} has no {task.stem}_train.* or _dev.* file.")
    try:
        return _download_split(task, "train"), _download_split(task, "test")
    except Exception as error:  # the Hub client's errors have no common base class
        if name != "age":
            raise LearnscopeError(
                f"Cannot download {task.title} from {HUB_DATASET} ({summarize_error(error)[:80]}). "
                "Pass its directory as --data."
            ) from error
    log.warning("%s is unreachable. Generating the age comparison items.", HUB_DATASET)
    return generate_age_items(range(41, 105)), generate_age_items(range(15, 38))


def _download_split(task: Task, split: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(
        hf_hub_download(HUB_DATASET, f"{task.hub_directory}/{split}.jsonl", repo_type="dataset")
    )


def generate_age_items(ages: range) -> list[dict[str, Any]]:
    rng = random.Random(0)
    return [
        {
            "question": f"A {a} year old person age is [MASK] than a {b} year old person .",
            "choices": rng.sample(["younger", "older"], 2),
            "answer": "younger" if a < b else "older",
        }
        for a, b in permutations(ages, 2)
    ]
