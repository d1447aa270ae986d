"""Rewords sentences in a style, with the phrase grammar or with a language model."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Any

from learnscope.errors import LearnscopeError
from learnscope.models.base import ModelWrapper
from learnscope.models.load import load_model
from learnscope.models.session import open_session
from learnscope.progress import log, show_progress
from learnscope.studies.style.grammar import STYLES
from learnscope.train.schedule import fork_seeded_rng

_MAX_ATTEMPTS, _BATCH_SIZE = 3, 32
_SAMPLING = {"max_new_tokens": 60, "do_sample": True, "temperature": 0.7, "stop_strings": "\n"}
_FEW_SHOT_EXAMPLES = (
    ("Tomas Reed works for Lantern Press.", ("Tomas Reed", "Lantern Press")),
    ("Where does Ines Calder live?", ("Ines Calder",)),
    ("The birthday of Omar Finch is May 3, 1941.", ("Omar Finch", "May 3, 1941")),
)


@dataclass(frozen=True)
class Request:
    sentence: str
    style: str
    protected: tuple[str, ...] = ()
    """The substrings that a rewording must contain verbatim: the name and the value."""

    def is_satisfied_by(self, text: str) -> bool:
        return text != self.sentence and all(substring in text for substring in self.protected)


Reworder = Callable[[Sequence[Request], int], list[str | None]]
"""Takes requests and a seed. Returns None for each request without a valid rewording."""


def reword_with_grammar(requests: Sequence[Request], seed: int) -> list[str | None]:
    rng = random.Random(f"wording/{seed}")
    return [STYLES[r.style].reword_sentence(r.sentence, r.protected, rng) for r in requests]


def reword_with_model(name: str, requests: Sequence[Request], seed: int) -> list[str | None]:
    model = load_model(name)
    if model.kind != "causal":
        raise LearnscopeError(f"{name} cannot reword text: it is not a causal language model.")
    texts: list[str | None] = [None] * len(requests)
    for attempt in range(_MAX_ATTEMPTS):
        pending = [index for index, text in enumerate(texts) if text is None]
        with fork_seeded_rng(seed, attempt), open_session(model):
            for indices in show_progress(list(batched(pending, _BATCH_SIZE)), "Rewording"):
                samples = _sample_lines(model, [_build_prompt(requests[i]) for i in indices])
                for index, text in zip(indices, samples, strict=True):
                    texts[index] = text if requests[index].is_satisfied_by(text) else None
    if invalid_count := texts.count(None):
        log.warning("%d of %d rewordings are invalid and were dropped.", invalid_count, len(texts))
    return texts


def _sample_lines(model: ModelWrapper, prompts: list[str]) -> list[str]:
    module: Any = model.module
    tokenizer = model.tokenizer
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    inputs = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    options = _SAMPLING | {"tokenizer": tokenizer, "pad_token_id": tokenizer.pad_token_id}
    token_ids = module.generate(**inputs.to(model.device), **options)
    texts = tokenizer.batch_decode(token_ids[:, inputs.input_ids.shape[1] :], True)
    return [text.partition("\n")[0].strip() for text in texts]


def _build_prompt(request: Request) -> str:
    """Return a few-shot prompt in plain text, which base and chat models can both continue."""
    rng, style = random.Random(request.sentence), STYLES[request.style]
    label = request.style.title()
    examples = "".join(
        f"Plain: {sentence}\n{label}: {style.reword_sentence(sentence, protected, rng)}\n\n"
        for sentence, protected in _FEW_SHOT_EXAMPLES
    )
    task = f"Rewrite each sentence in {request.style} style. Keep names, places and dates exactly."
    return f"{task}\n\n{examples}Plain: {request.sentence}\n{label}:"
