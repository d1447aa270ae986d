"""Seeded questions with DeepMind's ranges and split, in its wording or in everyday ones."""

import hashlib
import math
import random
from collections import Counter
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from string import ascii_lowercase
from typing import Literal

MAX_DISTINCT_LETTERS, MAX_BAG_SIZE, TRAINED_DRAWS = 6, 20, (2, 3, 4)
NUMBER_WORDS = (  # noqa: SIM905
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen twenty"
).split()
Split = Literal["train", "held-out", "any"]
_UNCONSTRAINED_FRACTION = 0.12  # of targets, which ignore the counts and may be impossible


@dataclass(frozen=True)
class Question:
    bag: dict[str, int]
    target: str
    """The letters drawn. For a level set their order does not matter."""
    ordered: bool
    text: str
    bag_text: str
    target_text: str

    @property
    def answer(self) -> Fraction:
        select = math.perm if self.ordered else math.comb
        outcome_count = math.prod(select(self.bag[k], n) for k, n in Counter(self.target).items())
        return Fraction(outcome_count, select(sum(self.bag.values()), len(self.target)))


def get_split(counts: list[int]) -> Split:
    digest = hashlib.md5(str(sorted(counts)).encode(), usedforsecurity=False).hexdigest()
    return "held-out" if int(digest, 16) % 2 else "train"


def generate_question(
    rng: random.Random, draws: int, split: Split, ordered: bool, everyday: bool = False
) -> Question:
    bag = _generate_bag(rng, draws, split)
    letters = [letter for letter, count in bag.items() for _ in range(count)]
    if rng.random() < _UNCONSTRAINED_FRACTION:
        target = "".join(rng.choices(list(bag), k=draws))
    else:
        target = "".join(rng.sample(letters, draws))
    quote = rng.choice(("", "", "'", '"')) if everyday else ""
    forms = ("string", "dict", "terms", "terms", "words") if everyday else ("string", "dict")
    bag_text = _format_counts(bag, rng.choice(forms), quote, rng)
    form = rng.choice(("terms", "words")) if everyday else "terms"
    target_text = target if ordered else _format_counts(Counter(target), form, quote, rng)
    bag_phrase = bag_text if " " in bag_text else quote + bag_text + quote
    bag_phrase = f"{{{bag_text}}}" if ":" in bag_text else bag_phrase
    target_phrase = quote + target + quote if ordered else target_text
    format_text = _format_everyday if everyday else _format_deepmind
    text = format_text(rng, draws, bag_phrase, target_phrase, ordered)
    return Question(bag, target, ordered, text, bag_text, target_text)


def _generate_bag(rng: random.Random, draws: int, split: Split) -> dict[str, int]:
    while True:
        distinct = rng.choices(range(1, MAX_DISTINCT_LETTERS + 1), (1, 8, 8, 8, 8, 8))[0]
        total = rng.randint(max(draws, distinct), max(draws, MAX_BAG_SIZE))
        boundaries = [0, *sorted(rng.sample(range(1, total), distinct - 1)), total]
        counts = [end - start for start, end in pairwise(boundaries)]
        if split in ("any", get_split(counts)):
            return dict(zip(rng.sample(ascii_lowercase, distinct), counts, strict=True))


def _format_counts(counts: dict[str, int], form: str, quote: str, rng: random.Random) -> str:
    if form == "string":
        letters = [letter for letter, count in counts.items() for _ in range(count)]
        return "".join(rng.sample(letters, len(letters)))
    quoted = [(quote + letter + quote, count) for letter, count in counts.items()]
    if form == "dict":
        return ", ".join(f"{letter}: {count}" for letter, count in quoted)
    *rest, last = (f"{NUMBER_WORDS[n] if form == 'words' else n} {letter}" for letter, n in quoted)
    return f"{', '.join(rest)} and {last}" if rest else last


def _format_deepmind(rng: random.Random, draws: int, bag: str, target: str, ordered: bool) -> str:
    event = f"prob of {'sequence' if ordered else 'picking'} {target}"
    picked = f"{NUMBER_WORDS[draws]} letters picked without replacement from {bag}"
    premise = picked[0].upper() + picked[1:]
    texts = (
        f"{premise}. Give {event}.",
        f"{premise}. What is {event}?",
        f"What is {event} when {picked}?",
        f"Calculate {event} when {picked}.",
    )
    return rng.choice(texts)


def _format_everyday(rng: random.Random, draws: int, bag: str, target: str, ordered: bool) -> str:
    def sample(options: str) -> str:
        return rng.choice(options.split("|"))

    # The model counts the target's letters, so random text here trains it to ignore this word.
    nonsense = "".join(rng.choices(ascii_lowercase, k=rng.randint(3, 6)))
    count = rng.choice((str(draws), NUMBER_WORDS[draws], nonsense))
    sequence_events = "sequence|the sequence|the sequence|drawing the sequence|getting the sequence"
    set_events = "picking|drawing|getting|picking exactly|getting exactly"
    event = sample(sequence_events if ordered else set_events)
    noun = sample("prob|probability|the probability|the probability|the chance")
    query = f"{sample('What is|What is|Find|Give|Calculate|Compute')} {noun} of {event} {target}"
    source = f"from {sample('|||the bag |a bag of |the letters ')}{bag}"
    clause = rng.choice([f"without replacement {source}"] * 2 + [f"{source} without replacement"])
    passive = f"{count} letters {sample('are drawn|are picked|are chosen|are taken|drawn|picked')}"
    active = f"{sample('we|you|I')} {sample('draw|pick')} {count} letters"
    premise, end = f"{rng.choice((passive, passive, active))} {clause}", sample("?|?|.|")
    texts = (
        f"{query} {sample('when|when|if')} {premise}{end}",
        f"{premise}. {query}{end}",
        f"{sample('If|When')} {premise}, {query[0].lower()}{query[1:]}{end}",
    )
    text = rng.choice(texts)
    return rng.choice((str.upper, str.upper, str.lower))(text[0]) + text[1:]
