import json

import pytest
import torch
import transformers as hf

import tiny
from learnscope import load_model, run_probe
from learnscope.data.examples import sample_evenly
from learnscope.data.readers import read_records
from learnscope.models.session import open_session
from learnscope.probe.cloze import build_cloze
from learnscope.probe.items import Item, read_items
from learnscope.probe.passes import ModelRunner
from learnscope.settings.probe import ProbeSettings

ITEMS = [
    {
        "question": "the cat sat on a [MASK] and ran",
        "choices": ["mat", "pizza dog", "xq"],
        "answer": 0,
    },
    {"question": "[MASK] is big", "choices": ["the sky", "sea"], "answer": 1},
    {"question": "the c[MASK] ran", "choices": ["index", "ow"], "answer": 0},
    {"question": "the sky is" + " big and" * 15, "choices": ["blue", "red"], "answer": 0},
]


def fill_mask(item, choice):
    question = item["question"] if "[MASK]" in item["question"] else item["question"] + " [MASK]"
    return question.replace("[MASK]", choice)


def assert_scores(result, items, compute_score):
    for item, actual in zip(items, result.items, strict=True):
        with torch.no_grad():
            expected = torch.stack(
                [compute_score(item, choice) for choice in item["choices"]]
            ).log_softmax(0)
        assert actual.log_probs == pytest.approx(expected.tolist(), abs=1e-3)
        assert actual.prediction == expected.argmax()


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2", "opt", "bloom"])
def test_run_probe_scores_whole_sentence_for_causal_model(family):
    module = tiny.build_module(family, max_position_embeddings=256)
    tokenizer = tiny.build_tokenizer()

    def compute_score(item, choice):
        ids = torch.tensor([0, *tokenizer(fill_mask(item, choice)).input_ids])
        return module(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None]).sum()

    assert_scores(run_probe(module, ITEMS, tokenizer=tokenizer), ITEMS, compute_score)
    model = load_model(module, tokenizer=tokenizer)
    with open_session(model) as session:
        runner = ModelRunner(model, session, model.build_batcher())
        assert runner.supports_trees() == (family != "bloom")


@pytest.mark.parametrize("normalise", ["sum", "mean"])
def test_run_probe_scores_every_choice_token_for_masked_model(normalise):
    module, tokenizer = tiny.build_module("roberta"), tiny.build_tokenizer("both")

    def compute_score(item, choice):
        ids = tokenizer(fill_mask(item, choice)).input_ids
        span = [
            index
            for index, token in enumerate(ids)
            if tokenizer.decode(ids[: index + 1]).count(" ") == 5
        ]
        span = range(span[0], len(ids) - 3)  # up to " and ran</s>"
        log_probs = []
        for index in span:
            inputs = torch.tensor(ids)
            inputs[index : span[-1] + 1] = tokenizer.mask_token_id
            log_probs.append(module(inputs[None]).logits[0, index].log_softmax(0)[ids[index]])
        return getattr(torch.stack(log_probs), normalise)()

    result = run_probe(module, ITEMS[:1], tokenizer=tokenizer, normalise=normalise)
    assert_scores(result, ITEMS[:1], compute_score)
    assert normalise in result.scoring


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_run_probe_is_independent_of_batching(family):
    module, tokenizer = tiny.build_module(family), tiny.build_family_tokenizer(family)
    batched = run_probe(module, ITEMS, tokenizer=tokenizer).items
    for item, actual in zip(ITEMS, batched, strict=True):
        unbatched = run_probe(module, [item], tokenizer=tokenizer, batch_tokens=1).items[0]
        assert actual.log_probs == pytest.approx(unbatched.log_probs, abs=1e-4)


def test_run_probe_scores_sentinel_span_for_pretrained_t5():
    name, question = "google-t5/t5-small", "The capital of France is [MASK]."
    item = {"question": question, "choices": ["Paris", "a pizza"], "answer": 0}
    module = hf.AutoModelForSeq2SeqLM.from_pretrained(name)
    tokenizer = hf.AutoTokenizer.from_pretrained(name)

    def compute_score(item, choice):
        source = tokenizer(item["question"].replace("[MASK]", "<extra_id_0>"), return_tensors="pt")
        target = tokenizer(f"<extra_id_0> {choice}<extra_id_1>", return_tensors="pt")
        labels = target.input_ids[:, :-1]
        return -module(**source, labels=labels).loss * labels.shape[1]

    result = run_probe(name, [item])
    assert_scores(result, [item], compute_score)
    assert result.accuracy == 1


def test_run_probe_tokenizes_completed_sentence_for_pretrained_roberta():
    model = load_model("FacebookAI/roberta-base")
    tokens_by_question = {
        "I eat a [MASK].": ["Ġpizza", "Ġpasta"],
        "It is un [MASK].": ["Ġtrue", "Ġclean"],
        "[MASK] is late.": ["He", "She"],
    }
    joined = Item(0, "It is un[MASK].", ("true", "able"))
    target_ids = [token for *_, token in build_cloze(model, [joined]).targets]
    assert model.tokenizer.convert_ids_to_tokens(target_ids) == ["Ġuntrue", "Ġunable"]
    for question, tokens in tokens_by_question.items():
        ids = model.tokenizer.convert_tokens_to_ids(tokens)
        item = {
            "question": question,
            "choices": [token.lstrip("Ġ") for token in tokens],
            "answer": 0,
        }
        sentences = [
            model.tokenizer(fill_mask(item, choice)).input_ids for choice in item["choices"]
        ]
        assert all(token in sentence for token, sentence in zip(ids, sentences, strict=True))
        inputs, index = torch.tensor(sentences[0]), sentences[0].index(ids[0])
        inputs[index] = model.tokenizer.mask_token_id
        expected = model.module(inputs[None]).logits[0, index, ids].log_softmax(0).tolist()
        assert run_probe(model, [item]).items[0].log_probs == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    "name",
    [
        "bert-base-uncased__antonym_synonym_negation",
        "roberta-base__antonym_synonym_negation",
        "roberta-large__number_comparison_age_compare_masked",
    ],
)
def test_run_probe_matches_stored_predictions_of_pretrained_model(get_external_data_path, name):
    expected = json.loads(get_external_data_path(f"olmpics/expected/{name}.json").read_text())
    records = list(read_records(get_external_data_path(f"olmpics/{expected['file']}"), ()))
    log_probs = torch.tensor(expected["log_probs"])
    answers = torch.tensor([item.answer for item in read_items(records, ProbeSettings())])
    is_correct = (log_probs.argmax(1) == answers).double()
    assert is_correct.mean().item() == pytest.approx(expected["accuracy"])

    indices = list(sample_evenly(range(len(records)), 60))
    result = run_probe(expected["model"], [records[index] for index in indices])
    actual = torch.tensor([item.log_probs for item in result.items])
    assert torch.equal(actual.argmax(1), log_probs[indices].argmax(1))
    assert (actual - log_probs[indices]).abs().max() < 1e-3
    assert result.accuracy == pytest.approx(is_correct[indices].mean().item())


def test_probe_command_compares_models_and_escapes_html(tmp_path, gpt2, cli):
    rows = [
        {
            "question": "<script> [MASK]",
            "choices": ["cat", "dog"],
            "answer": n % 2,
            "wording": n // 2,
        }
        for n in range(4)
    ]
    data = tiny.write_jsonl(
        tmp_path / "items.jsonl",
        [*rows, rows[0] | {"answer": "cow"}, rows[0] | {"question": " cat" * 99}],
    )
    other = tiny.save_model(tmp_path / "other", seed=1)
    actual = cli(
        "probe", "--model", gpt2, other, "--data", data, "--out", tmp_path / "out", "--json"
    )
    assert (actual["accuracy"], actual["chance"]) == (0.5, 0.5)
    assert (len(actual["models"]), len(actual["wordings"])) == (2, 2)
    assert [item["problem"] is None for item in actual["items"]] == [True] * 4 + [False] * 2
    assert "<script" not in (tmp_path / "out/report.html").read_text()
    assert "to every item" in cli("probe", "--model", gpt2, "--model", other, "--data", data)
