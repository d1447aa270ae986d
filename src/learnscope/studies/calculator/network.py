"""The character model: a small decoder without position embeddings.

A causal convolution provides local order, and gated cumulative sums (`tally`) provide counts.
Neither depends on the sequence length, so the model generalizes to longer inputs. Each position
also receives the prompt's first character and its own similarity to the second (`opening`). The
copy head adds one logit for each prompt position.

Parameter and submodule names are keys of stored weights, so they must not change.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from learnscope.models.precision import FP32, apply_precision
from learnscope.settings.calculator import TrainSettings
from learnscope.tooluse.causal import pad_prompts

PAD, START, END, POINTER_INPUT, UNKNOWN = range(5)
VOCABULARY_SIZE = 128
"""Lower token ids are ASCII codes, and id `VOCABULARY_SIZE + i` points to position `i`."""
POINTER_BASE = 0xE000
"""In text, a pointer to position `i` is the character `POINTER_BASE + i`."""
_POINTER_OFFSET = POINTER_BASE - VOCABULARY_SIZE
_HEAD_COUNT, _KERNEL_SIZE, _COUNTER_COUNT, _LOOKAHEAD = 4, 4, 16, 4


def encode_text(text: str) -> list[int]:
    return [
        code if 32 <= code < 127 else code - _POINTER_OFFSET if code >= POINTER_BASE else UNKNOWN
        for code in map(ord, text)
    ]


def _add_convolution(hidden: Tensor, padded: Tensor, taps: Tensor) -> Tensor:
    for offset, tap in enumerate(taps):
        hidden = torch.addcmul(hidden, padded[:, offset : offset + hidden.shape[1]], tap)
    return hidden


class _Block(nn.Module):
    def __init__(self, settings: TrainSettings) -> None:
        super().__init__()
        width, counter_count = settings.width, _COUNTER_COUNT * settings.tally
        self.taps = (
            nn.Parameter(0.3 * torch.randn(_KERNEL_SIZE, width)) if settings.convolution else None
        )
        self.mix_in = nn.Linear(width, 3 * width + counter_count, bias=False)
        with torch.no_grad():  # keys equal queries, so attention initially matches equal letters
            self.mix_in.weight[width : 2 * width] = self.mix_in.weight[:width]
        self.mix_out = nn.Linear(width + counter_count, width, bias=False)
        self.up, self.down = nn.Linear(width, 3 * width), nn.Linear(3 * width, width, bias=False)

    def forward(
        self, x: Tensor, token_mask: Tensor | None, attention_mask: Tensor | None, cache: dict
    ) -> Tensor:
        """Apply the block. The masks exclude left padding. Training pads on the right."""
        width = x.shape[2]
        hidden = F.layer_norm(x, (width,))
        hidden = hidden if token_mask is None else hidden * token_mask
        if self.taps is not None:
            history = cache.get("history", hidden.new_zeros(len(x), _KERNEL_SIZE - 1, width))
            padded = torch.cat([history, hidden], dim=1)
            cache["history"] = padded[:, 1 - _KERNEL_SIZE :]
            hidden = _add_convolution(hidden, padded, self.taps)
        *projections, gates = self.mix_in(hidden).tensor_split((width, 2 * width, 3 * width), dim=2)
        query, key, value = (p.unflatten(2, (_HEAD_COUNT, -1)).transpose(1, 2) for p in projections)
        if "key" in cache:
            key, value = torch.cat([cache["key"], key], 2), torch.cat([cache["value"], value], 2)
        attended = F.scaled_dot_product_attention(
            query, key, value, attention_mask, is_causal=attention_mask is None
        )
        increments = torch.sigmoid(gates - 2)
        increments = increments if token_mask is None else increments * token_mask
        counts = increments.cumsum(1) + cache.get("counts", 0)
        cache.update(key=key, value=value, counts=counts[:, -1:])
        x = x + self.mix_out(torch.cat([attended.transpose(1, 2).flatten(2), counts / 4], dim=2))
        return x + self.down(F.relu(self.up(F.layer_norm(x, (width,)))))


class Network(nn.Module):
    def __init__(self, settings: TrainSettings) -> None:
        super().__init__()
        self.has_opening, self.has_copy_head = settings.opening, settings.format == "pointer-tree"
        width = settings.width
        self.embedding = nn.Embedding(VOCABULARY_SIZE, width)
        self.blocks = nn.ModuleList(_Block(settings) for _ in range(settings.layers))
        self.output = nn.Linear(width, VOCABULARY_SIZE)
        if self.has_opening:
            self.first = nn.Embedding(VOCABULARY_SIZE, width)
            self.likeness = nn.Parameter(torch.randn(width))
        if self.has_copy_head:
            self.ahead = nn.Parameter(0.3 * torch.randn(_LOOKAHEAD + 1, width))
            key_layers = nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 32)
            self.pointer_key, self.pointer_query = nn.Sequential(*key_layers), nn.Linear(width, 32)

    def forward(
        self,
        ids: Tensor,
        prefix_ids: Tensor,
        token_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        caches: Sequence[dict] = (),
    ) -> Tensor:
        """Return the hidden states. `prefix_ids` holds the first two tokens of each prompt."""
        x = self.embedding(ids.masked_fill(ids >= VOCABULARY_SIZE, POINTER_INPUT))
        if self.has_opening:
            similarity = F.cosine_similarity(x, self.embedding(prefix_ids[:, 1:]), dim=2).pow(3)
            x = x + self.first(prefix_ids[:, :1]) / 2 + similarity[:, :, None] * self.likeness
        for index, block in enumerate(self.blocks):
            x = block(x, token_mask, attention_mask, caches[index] if caches else {})
        return F.layer_norm(x, x.shape[-1:])

    def compute_pointer_keys(self, hidden: Tensor, prompt_mask: Tensor) -> Tensor:
        """Include `_LOOKAHEAD` later positions in each key, since they determine a span's end."""
        padded = F.pad(hidden * prompt_mask[:, :, None], (0, 0, 0, _LOOKAHEAD))
        return self.pointer_key(_add_convolution(hidden, padded, self.ahead))

    def compute_pointer_logits(self, hidden: Tensor, keys: Tensor, prompt_mask: Tensor) -> Tensor:
        logits = self.pointer_query(hidden) @ keys.mT / 4
        return logits.masked_fill(~prompt_mask[:, None], -torch.inf)

    def compute_losses(self, ids: Tensor, targets: Tensor, prompt_mask: Tensor) -> Tensor:
        """Return the cross-entropy at each position whose target is not negative."""
        hidden, is_scored = self(ids, ids[:, :2]), targets >= 0
        logits = self.output(hidden[is_scored])
        if self.has_copy_head:
            keys = self.compute_pointer_keys(hidden, prompt_mask)
            pointer_logits = self.compute_pointer_logits(hidden, keys, prompt_mask)
            logits = torch.cat([logits, pointer_logits[is_scored]], dim=1)
        return F.cross_entropy(logits, targets[is_scored], reduction="none")


class CharacterDecoder:
    """Implements `tooluse.decode.Decoder` for a `Network`."""

    end_tokens, context = frozenset([END]), 2000

    def __init__(self, network: Network) -> None:
        self.network, self.device = network, network.output.weight.device

    def encode_prompt(self, text: str) -> list[int]:
        return [*(t if t < VOCABULARY_SIZE else UNKNOWN for t in encode_text(text)), START]

    def encode(self, text: str) -> list[int]:
        return encode_text(text)

    def decode(self, tokens: Sequence[int]) -> str:
        return "".join(chr(t if t < VOCABULARY_SIZE else t + _POINTER_OFFSET) for t in tokens)

    def running(self) -> AbstractContextManager[None]:
        return apply_precision(FP32, self.network, self.device)

    def start(self, prompts: Sequence[list[int]]) -> Tensor:
        ids, mask = pad_prompts(prompts, self.device)
        self.mask = mask = mask.bool()
        self.prefix_ids = ids.new_tensor([[*prompt, PAD][:2] for prompt in prompts])
        self.caches: list[dict] = [{} for _ in self.network.blocks]
        columns = torch.arange(ids.shape[1], device=self.device)
        attends = (mask[:, None] & (columns <= columns[:, None])) | (columns == columns[:, None])
        hidden = self.network(ids, self.prefix_ids, mask[:, :, None], attends[:, None], self.caches)
        self.pointer_cache: dict[str, Tensor] = {}
        if self.network.has_copy_head:  # pointers are relative to the unpadded prompt
            unpadded = (columns + (~mask).sum(1, keepdim=True))[:, :, None] % len(columns)
            keys = self.network.compute_pointer_keys(hidden, mask).take_along_dim(unpadded, 1)
            self.pointer_cache = {"keys": keys, "prompt_mask": mask.flip(1)}
        return self._compute_logits(hidden[:, -1:])

    def step(self, tokens: Tensor) -> Tensor:
        self.mask = F.pad(self.mask, (0, 1), value=True)
        ids = tokens.to(self.device)[:, None]
        hidden = self.network(ids, self.prefix_ids, None, self.mask[:, None, None], self.caches)
        return self._compute_logits(hidden)

    def keep(self, rows: Tensor) -> None:
        self.mask, self.prefix_ids = self.mask[rows], self.prefix_ids[rows]
        for cache in (*self.caches, self.pointer_cache):
            cache.update({name: values[rows] for name, values in cache.items()})

    def _compute_logits(self, hidden: Tensor) -> Tensor:
        logits = [self.network.output(hidden)]
        if self.pointer_cache:
            logits.append(self.network.compute_pointer_logits(hidden, **self.pointer_cache))
        return torch.cat(logits, dim=2)[:, 0]
