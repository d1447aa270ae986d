"""Lexical overlap between a training row and a keep row, weighted by inverse document frequency.

Gradients alone cannot distinguish a row that contradicts a fact about Ada Fairholm from one about
Ada Dunwick, which affects that fact only because a small model confuses the two.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # in these scripts each character is a word
_WORD_PATTERN = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")
_MAX_WINDOWS, _WINDOW_RADIUS = 3, 12


@dataclass(frozen=True)
class WordWindow:
    words: Sequence[str]
    answer_start: int
    """The index of the first regressed word, which a contradicting row would replace."""

    @staticmethod
    def from_question(text: str) -> "WordWindow":
        words = _split_words(text)[-4 * _WINDOW_RADIUS :]
        return WordWindow(words, len(words))


def extract_windows(tokens: Sequence[str], loss_changes: Sequence[float]) -> list[WordWindow]:
    """Return a window around each of the tokens whose loss increased most."""
    words, windows = _split_words("".join(tokens)), []
    for index in np.argsort(loss_changes)[::-1][:_MAX_WINDOWS].tolist():
        if loss_changes[index] >= max(loss_changes) / 4:
            center = max(0, len(_split_words("".join(tokens[: index + 1]))) - 1)
            start = max(0, center - _WINDOW_RADIUS)
            windows.append(WordWindow(words[start : center + _WINDOW_RADIUS], center - start))
    return windows


def count_documents(texts: Iterable[str], windows: Iterable[WordWindow]) -> Counter[str]:
    """Return how many of `texts` contain each word of `windows`."""
    vocabulary = {word for window in windows for word in window.words}
    return Counter(word for text in texts for word in vocabulary.intersection(_split_words(text)))


def compute_overlap(window: WordWindow, text: str, document_counts: Counter[str]) -> float:
    """Return the weighted fraction of `window` that `text` contains, excluding the answer."""
    text_words, words, start = set(_split_words(text)), window.words, window.answer_start
    answer_length = len(list(takewhile(lambda word: word not in text_words, words[start:])))
    if not words or 2 * answer_length > len(words):
        return 0.0
    context = {*words[:start], *words[start + answer_length :]}
    weights = {word: 1 / max(1, document_counts[word]) for word in context}
    return sum(weights[word] for word in context & text_words) / sum(weights.values())


def _split_words(text: str) -> list[str]:
    return _WORD_PATTERN.findall(text.casefold())
