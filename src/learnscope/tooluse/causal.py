"""Implements `Decoder` for Hugging Face causal models."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from learnscope.data.batching import pad_ids
from learnscope.errors import LearnscopeError
from learnscope.models.adapters import unwrap_peft_model
from learnscope.models.base import ModelWrapper
from learnscope.models.session import open_session
from learnscope.models.text import LanguageModel


def pad_prompts(prompts: Sequence[list[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the token ids left-padded with 0, and their integer attention mask."""
    mask = [[1] * len(prompt) for prompt in prompts]
    return pad_ids(prompts, 0, device, "left"), pad_ids(mask, 0, device, "left")


class CausalDecoder:
    def __init__(self, model: ModelWrapper) -> None:
        if not isinstance(model, LanguageModel) or model.kind != "causal" or not model.tokenizer:
            raise LearnscopeError("Decoding needs a causal language model with its tokenizer.")
        self.model, self.tokenizer = model, model.tokenizer
        self.context = model.row_tokenizer.context_length
        eos_ids = getattr(getattr(model.module, "generation_config", None), "eos_token_id", None)
        end_ids = [
            self.tokenizer.eos_token_id,
            *(eos_ids if isinstance(eos_ids, list) else [eos_ids]),
        ]
        self.end_tokens = frozenset(token for token in end_ids if token is not None)
        self.cache: Any = None
        # The parameter's name differs between the supported versions of transformers.
        parameters = inspect.signature(type(unwrap_peft_model(model.module)).forward).parameters
        self.cache_name = "cache" if "cache" in parameters else "past_key_values"

    def encode_prompt(self, text: str) -> list[int]:
        bos = self.tokenizer.bos_token
        return self.tokenizer(text, add_special_tokens=not (bos and text.startswith(bos))).input_ids

    def encode(self, text: str) -> list[int]:
        # SentencePiece prepends a space to its input, so encode `text` after a prefix.
        for prefix in ("\n", "0", "a", ""):
            prefix_ids = self.tokenizer.encode(prefix, add_special_tokens=False)
            ids = self.tokenizer.encode(prefix + text, add_special_tokens=False)
            if ids[: len(prefix_ids)] == prefix_ids:
                break
        return ids[len(prefix_ids) :]

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            with open_session(self.model):
                yield
        finally:
            self.cache = None

    def start(self, prompts: Sequence[list[int]]) -> Tensor:
        ids, self.mask = pad_prompts(prompts, self.model.device)
        self.cache = None
        return self._compute_logits(ids)

    def step(self, tokens: Tensor) -> Tensor:
        self.mask = torch.nn.functional.pad(self.mask, (0, 1), value=1)
        return self._compute_logits(tokens.to(self.mask.device)[:, None])

    def keep(self, rows: Tensor) -> None:
        self.mask = self.mask[rows]
        self.cache.reorder_cache(rows.to(self.mask.device))

    def _compute_logits(self, ids: Tensor) -> Tensor:
        # Finished rows stay in the batch, and must not overflow the position embeddings.
        positions = (self.mask.cumsum(1) - 1).clamp(0, self.context - 1)[:, -ids.shape[1] :]
        output = self.model.module(
            input_ids=ids,
            attention_mask=self.mask,
            position_ids=positions,
            use_cache=True,
            logits_to_keep=1,
            **{self.cache_name: self.cache},
        )
        self.cache = output.get("cache", output.get("past_key_values"))
        if self.cache is None:
            raise LearnscopeError("The model returns no key-value cache, which decoding needs.")
        return output.logits[:, -1]
