import pytest

from learnscope.tooluse.tree import run_trees


def write_fibonacci(contexts):
    return [n if int(n) < 2 else f"<[<{n}-1>]+[<{n}-2>]>" for n in contexts]


def test_run_trees_batches_steps_and_writes_each_context_once():
    batches = []
    runs = run_trees(
        lambda contexts: batches.append(contexts) or write_fibonacci(contexts), ["20", "10"]
    )
    assert [run.result for run in runs] == ["6765", "55"]
    assert batches[0] == ["20", "10"]
    assert sorted(int(n) for batch in batches for n in batch) == list(range(21))


def test_run_trees_continues_step_after_semicolon():
    outputs = {"q": "[half];", "half": "<1/2>", "q1/2;": "small"}
    assert run_trees(lambda contexts: [outputs[c] for c in contexts], ["q"])[0].result == "small"


@pytest.mark.parametrize(
    ("output", "error"),
    [
        ("[x]", "max_depth"),
        ("[1]" * 600, "max_calls"),
        ("<1/0>", "division by zero"),
        ("[1", "do not match"),
        (None, "did not finish"),
        ("<449!>" * 11, "exceeded 10000 characters"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_run_trees_isolates_failed_tree(output, error):
    failed, succeeded = run_trees(
        lambda contexts: [output if c == "x" else c for c in contexts], ["x", "1"]
    )
    assert (failed.result, succeeded.result) == (None, "1")
    assert error in failed.error
