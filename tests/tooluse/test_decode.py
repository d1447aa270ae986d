from contextlib import nullcontext

import numpy as np
import pytest
import torch

import tiny
from learnscope import Tool, finetune, generate_with_tools, load_model
from learnscope.settings.train import FinetuneSettings
from learnscope.tooluse.calculator import calculate
from learnscope.tooluse.tools import training_row

CALCULATOR = Tool(calculate)


def decode_uncached(module, tokenizer, prompt, trigger, max_new_tokens):
    """Decode one row without a cache, and insert `<ok>` after each trigger."""
    ids = tokenizer(prompt).input_ids
    start, span_start = len(ids), len(ids)
    while len(ids) < start + max_new_tokens:
        token = int(module(torch.tensor([ids])).logits[0, -1].argmax())
        if token == tokenizer.eos_token_id:
            break
        prefix, text = (
            tokenizer.decode(ids[span_start:]),
            tokenizer.decode([*ids[span_start:], token]),
        )
        if trigger in text:
            remainder = text[len(prefix) : text.index(trigger) + 1]
            ends_at_trigger = text.index(trigger) + 1 == len(text)
            ids += [token] * ends_at_trigger + tokenizer(
                "<ok>" if ends_at_trigger else remainder + "<ok>"
            ).input_ids
            span_start = len(ids)
        else:
            ids.append(token)
    return tokenizer.decode(ids[start:])


@pytest.mark.parametrize("family", ["gpt2", "llama", "opt"])
def test_generate_with_tools_matches_unbatched_uncached_decoding(family):
    module = tiny.build_module(family, initializer_range=0.3)
    tokenizer, prompts = tiny.build_tokenizer(), tiny.generate_sentences(12)
    generations = generate_with_tools(
        module, prompts, [Tool(lambda _: "<ok>", "a")], max_new_tokens=20, tokenizer=tokenizer
    )
    assert [row.text for row in generations] == [
        decode_uncached(module, tokenizer, p, "a", 20) for p in prompts
    ]
    assert any(("<ok>", True) in row.parts for row in generations)


class ScriptedDecoder:
    """Predicts each row's next token from its last token, by lookup in `transitions`."""

    end_tokens, context = frozenset([0]), 99
    tokens = ("", "a", "b", "1+2", "1/0", "=9", "=", "3", ";done")
    transitions = {"a": "1+2", "b": "1/0", "1+2": "=9", "1/0": "=", "3": ";done"}  # noqa: RUF012

    def encode(self, text):
        return [self.tokens.index(character) for character in text]

    encode_prompt = encode

    def decode(self, tokens):
        return "".join(self.tokens[token] for token in tokens)

    def start(self, prompts):
        return self.step([prompt[-1] for prompt in prompts])

    def step(self, tokens):
        return torch.eye(9)[
            [self.tokens.index(self.transitions.get(self.tokens[t], "")) for t in tokens]
        ]

    def keep(self, rows):
        pass

    def running(self):
        return nullcontext()


def test_generate_with_tools_truncates_trigger_token_and_isolates_errors():
    succeeded, failed, empty = generate_with_tools(ScriptedDecoder(), ["a", "b", ""], [CALCULATOR])
    assert (succeeded.parts, succeeded.error) == (
        [("1+2=", False), ("3", True), (";done", False)],
        None,
    )
    assert (failed.text, failed.error) == ("1/0=", "the tool failed on '1/0': division by zero")
    assert "prompt length 0" in empty.error


@pytest.mark.parametrize(
    ("chat", "expected"), [(False, " 1+2=;2*5=</s>"), (True, "1+2=;2*5=<|end|>")]
)
def test_training_row_excludes_tool_output_from_loss(chat, expected):
    row = training_row("sum:", " 1+2=;2*5=", [CALCULATOR])
    tokenizer = tiny.build_tokenizer(chat=chat)
    assert row["completion"] == " 1+2=3;2*5=10"
    assert row["unscored"] == [[5, 6], [11, 13]]
    model = load_model(tiny.build_module(), tokenizer=tokenizer)
    (example,) = tiny.encode(model, [row], FinetuneSettings())
    targets = np.concatenate([segment.targets for segment in example.segments])
    assert tokenizer.decode(targets[targets >= 0]) == expected


def test_generate_with_tools_calls_tool_from_fine_tuned_model(tmp_path, gpt2):
    expressions = {" cat": "12*12", " dog": "1/2+1/3"}
    rows = [
        training_row(name, f"{expression}=;end", [CALCULATOR])
        for name, expression in expressions.items()
    ]
    tuned = finetune(
        gpt2,
        tiny.write_jsonl(tmp_path / "rows.jsonl", rows),
        tmp_path / "run",
        epochs=80,
        lr=5e-3,
        checkpoint_every=99,
    )
    generations = generate_with_tools(tuned.path, list(expressions), [CALCULATOR])
    assert [row.text for row in generations] == ["12*12=144;end", "1/2+1/3=5/6;end"]
