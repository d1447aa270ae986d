import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from learnscope.data.examples import IGNORE_INDEX
from learnscope.data.labels import LabelSpace
from learnscope.data.tokenization import RowTokenizer
from learnscope.data.values import UnusableRowError
from learnscope.data.windows import split_causal_windows
from learnscope.settings.base import ReadSettings
from learnscope.settings.train import FinetuneSettings


def encode_row(record, tokenizer, kind="causal", settings=tiny.READ, max_length=128):
    labels = LabelSpace(("Neg", "Pos"), "single_label")
    return RowTokenizer(tokenizer, kind, max_length, 320, labels).encode_row(record, settings)


def decode_targets(example, tokenizer):
    targets = np.concatenate([segment.targets for segment in example.segments])
    return tokenizer.decode(targets[targets != IGNORE_INDEX])


@pytest.mark.parametrize("reply", ["a", "e", "end", "assistant", "|", "the cat"])
def test_chat_template_targets_exactly_the_reply(reply):
    tokenizer = tiny.build_tokenizer(chat=True)
    example = encode_row({"prompt": f"say {reply}", "completion": f" {reply} "}, tokenizer)
    assert decode_targets(example, tokenizer) == f"{reply}<|end|>"


@pytest.mark.parametrize(
    ("chat", "expected"), [(True, "red<|end|>blue<|end|>"), (False, " red blue</s>")]
)
def test_messages_target_only_assistant_turns(chat, expected):
    tokenizer = tiny.build_tokenizer(chat=chat)
    turns = [("system", "blue"), ("user", "red"), ("assistant", "red")]
    turns += [("user", "sky"), ("Assistant", "blue")]
    messages = [{"role": role, "content": content} for role, content in turns]
    assert decode_targets(encode_row({"messages": messages}, tokenizer), tokenizer) == expected


def test_prompt_and_completion_are_concatenated_without_a_template():
    tokenizer = tiny.build_tokenizer()
    example = encode_row({"prompt": "the sky is", "completion": " blue"}, tokenizer)
    assert example.token_ids.tolist() == tokenizer("the sky is blue</s>").input_ids
    assert decode_targets(example, tokenizer) == " blue</s>"


@pytest.mark.parametrize(("chat", "expected"), [(True, "blue<|end|>"), (False, "blue</s>")])
def test_text_mask_adds_no_space(chat, expected):
    tokenizer = tiny.build_tokenizer(chat=chat)
    row = {"prompt": "sky:", "completion": "blue"}
    assert (
        decode_targets(
            encode_row(row, tokenizer, settings=FinetuneSettings(loss_mask="text")), tokenizer
        )
        == expected
    )


@pytest.mark.parametrize("row", [{"prompt": "a", "completion": "b"}, "<s>the cat", "the cat"])
def test_encode_row_adds_exactly_one_bos(row):
    assert encode_row(row, tiny.build_tokenizer("bos", chat=True)).token_ids.tolist().count(0) == 1


def test_input_ids_keep_labels_and_drop_padding():
    row = {"input_ids": [1, 7, 8, 9], "labels": [1, -100, -100, 9], "attention_mask": [0, 1, 1, 1]}
    (segment,) = encode_row(row, None).segments
    assert (segment.inputs.tolist(), segment.targets.tolist()) == ([7, 8], [IGNORE_INDEX, 9])
    with pytest.raises(UnusableRowError, match="outside the vocabulary"):
        encode_row({"input_ids": [1, 999]}, None)


@given(st.lists(st.booleans(), min_size=1, max_size=90), st.integers(4, 20))
def test_causal_windows_fit_the_length_and_cover_each_target_once(scored, length):
    ids = np.arange(len(scored))
    segments = split_causal_windows(ids, np.where(scored, ids, IGNORE_INDEX), length)
    targets = [
        target for segment in segments for target in segment.targets if target != IGNORE_INDEX
    ]
    assert targets == [token for token in ids[1:] if scored[token]]
    for segment in segments:
        is_target = segment.targets != IGNORE_INDEX
        assert segment.size <= length
        assert (segment.targets[is_target] == segment.inputs[is_target] + 1).all()


def test_encode_row_rejects_a_row_without_targets():
    tokenizer = tiny.build_tokenizer()
    with pytest.raises(UnusableRowError, match=r"nothing is left to score.*first token"):
        encode_row("a", tokenizer)
    row = {"prompt": " cat" * 40, "completion": " dog"}
    with pytest.raises(UnusableRowError, match=r"nothing is left to score.*truncation"):
        encode_row(row, tokenizer, settings=ReadSettings(truncate=True), max_length=16)
    (segment,) = encode_row(row, tokenizer, max_length=16).segments
    assert (segment.size, segment.target_count) == (16, 2)


def test_masking_is_deterministic_and_skips_special_tokens():
    tokenizer, text = tiny.build_tokenizer("both"), " ".join(tiny.WORDS)
    row_tokenizer = RowTokenizer(tokenizer, "masked", 64, 320)
    first, _, repeated = (row_tokenizer.encode_row(row, tiny.READ) for row in (text, "a b", text))
    (segment,) = first.segments
    assert segment.inputs.tolist() == repeated.segments[0].inputs.tolist()
    assert segment.target_count == (segment.inputs == tokenizer.mask_token_id).sum() >= 3
    assert (segment.inputs[0], segment.inputs[-1]) == (0, 2)


def test_classifier_windows_cover_a_long_row_and_repeat_its_pair():
    row = {"text": " cat" * 50, "text_pair": " dog", "label": " pos"}
    example = encode_row(row, tiny.build_tokenizer("both"), "classifier", max_length=16)
    positions = set(np.concatenate([segment.positions for segment in example.segments]))
    assert positions == set(range(len(example.token_ids)))
    assert all(s.size <= 16 and s.inputs[-2] == example.token_ids[-2] for s in example.segments)
    assert sum(segment.weight for segment in example.segments) == pytest.approx(1)
    assert example.segments[0].targets == 1
    with pytest.raises(UnusableRowError, match="not one of"):
        encode_row(row | {"label": -1}, tiny.build_tokenizer("both"), "classifier")


def test_decode_tokens_concatenates_to_the_text():
    tokenizer, text = tiny.build_tokenizer(), "the café 猫 sat"
    texts = RowTokenizer(tokenizer, "causal", 64, 320).decode_tokens(
        encode_row(text, tokenizer).token_ids
    )
    assert "".join(texts) == text
