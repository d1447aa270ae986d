import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from learnscope import LearnscopeError
from learnscope.data.batching import Batcher
from learnscope.data.examples import Example, Segment


def build_examples(sizes):
    return [Example(row, None, segments=[Segment(None, size)]) for row, size in enumerate(sizes)]


def raise_if_over_64_tokens(batch):
    if len(batch.segments) * batch.segments[0].size > 64:
        raise torch.OutOfMemoryError


@given(st.lists(st.integers(1, 50), max_size=60), st.integers(1, 2000))
def test_batcher_computes_each_row_once_despite_out_of_memory(sizes, max_tokens):
    results = Batcher(max_tokens).map(raise_if_over_64_tokens, build_examples(sizes))
    indices = [index for batch, _ in results for index in batch.example_indices]
    assert sorted(indices) == list(range(len(sizes)))


def test_batcher_reports_row_that_exceeds_memory():
    with pytest.raises(LearnscopeError, match=r"Row 1 does not fit.*--max-length"):
        list(Batcher(1000).map(raise_if_over_64_tokens, build_examples([5, 100])))
