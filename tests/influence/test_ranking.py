import numpy as np
import pytest
import torch

from learnscope import select_rows
from learnscope.influence.ranking import list_top_rows, merge_top_rows


@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize("block_size", [1, 7, 50])
@pytest.mark.parametrize("count", [1, 12, 99])
def test_merge_top_rows_equals_stable_sort(count, block_size, largest):
    scores = torch.randint(4, (3, 50), generator=torch.Generator().manual_seed(0)).float()
    is_usable, sign = np.arange(50) % 5 > 0, -1 if largest else 1
    blocks = [(start, scores[:, start : start + block_size]) for start in range(0, 50, block_size)]
    top_scores, rows = merge_top_rows(blocks, is_usable, count, largest)
    usable_rows = np.flatnonzero(is_usable).tolist()
    expected = [sorted(usable_rows, key=values.__getitem__)[:count] for values in sign * scores]
    assert rows.tolist() == expected
    assert torch.equal(top_scores, scores.gather(1, rows))


@pytest.mark.parametrize("dtype", ["float16", ">f8", "int64", "uint8"])
def test_list_top_rows_breaks_ties_by_position(dtype):
    scores = np.array([9, 0, 2, 1, 2], dtype)
    assert list_top_rows(scores, np.arange(1, 5), 3) == [2, 4, 3]


def test_select_rows_ranks_unsigned_scores_in_ascending_order():
    assert select_rows(np.array([3, 1, 2], np.uint8), top=2, harmful=True) == [1, 2]
