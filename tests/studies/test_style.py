import json
import logging

import numpy as np
import pytest

import tiny
from learnscope import run_study
from learnscope.settings.studies import StyleSettings
from learnscope.studies.facts import generate_facts
from learnscope.studies.style import data, reword

INSTRUCT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_OPTIONS = {
    "people": 6,
    "minority_share": 0.2,
    "test_queries": 5,
    "dev_queries": 3,
    "pairs": 6,
    "components": [2, 4],
    "projection_dim": 4,
    "seeds": [0],
    "epochs": 1,
}


def get_keys(rows):
    return {row["key"] for row in rows}


def test_generate_splits_is_deterministic_and_disjoint():
    splits = data.generate_splits(StyleSettings(), 0, reword.reword_with_grammar)
    assert splits == data.generate_splits(StyleSettings(), 0, reword.reword_with_grammar)
    minority_rows = [row for row in splits["train"] if row["style"] == "pirate"]
    majority_rows = [row for row in splits["train"] if row["style"] != "pirate"]
    assert len(minority_rows) / len(splits["train"]) == 0.05
    groups = [minority_rows, splits["statement_pirate"], splits["dev_statement"], splits["pairs"]]
    assert len(set.union(*map(get_keys, groups))) == sum(len(get_keys(group)) for group in groups)
    assert get_keys(splits["statement_pirate"]) <= get_keys(majority_rows)
    assert not get_keys(minority_rows) & get_keys(majority_rows)
    facts = {fact.key: fact for fact in generate_facts(250, 0)}
    for row in splits["train"] + splits["statement_pirate"]:
        assert facts[row["key"]].name in row["text"]
        assert facts[row["key"]].value in row["text"]


def test_reword_with_model_drops_invalid_sentences():
    requests = [
        reword.Request(f.format_sentence(0), "pirate", (f.name, f.value))
        for f in generate_facts(1, 0)
    ]
    requests.append(reword.Request("Ada works here.", "pirate", ("an absent substring",)))
    *texts, unsatisfiable = reword.reword_with_model(INSTRUCT_MODEL, requests, 0)
    assert unsatisfiable is None
    assert any(texts)
    for text, request in zip(texts, requests, strict=False):
        assert text is None or all(substring in text for substring in request.protected)


def test_style_study_recomputes_only_stages_with_changed_inputs(tmp_path, gpt2, cli, caplog):
    out, config = tmp_path / "out", tmp_path / "config.yaml"
    config.write_text(json.dumps(SMALL_OPTIONS | {"model": str(gpt2)}))

    def list_computed_stages(*flags):
        caplog.clear()
        with caplog.at_level(logging.INFO, "learnscope"):
            cli("study", "style", "--out", out, "--config", config, *flags)
        return [r.args[0].name for r in caplog.records if r.msg.startswith("Computing")]

    assert list_computed_stages() == ["data", "model", "index", "queries", "scores"]
    results = cli("study", "style", "--out", out, "--show", "--json")
    assert {"r_between", "semantic_pca_k4_index", "choice_bm25"} < set(results["strategies"])
    assert np.load(out / "seed-0/scores/index.npy").shape == (5, 48)
    assert list_computed_stages() == []
    assert list_computed_stages("--components", 3) == ["scores"]
    assert list_computed_stages("--from-stage", "queries") == ["queries", "scores"]
    assert list_computed_stages("--lr", 0.01) == ["model", "index", "queries", "scores"]


def test_style_study_reads_published_splits_without_finetuning(tmp_path, gpt2):
    facts = generate_facts(6, 0)

    def build_rows(style, template_index, split_facts):
        requests = [
            reword.Request(f.format_sentence(template_index), style, (f.name, f.value))
            for f in split_facts
        ]
        return [
            {"fact": request.sentence, "reworded": text, "style": style, "template": template_index}
            | {"identifier": fact.person_index, "field": fact.field}
            | {"question": fact.question, "answer": fact.value}
            for fact, request, text in zip(
                split_facts, requests, reword.reword_with_grammar(requests, 0), strict=True
            )
        ]

    train = build_rows("shakespeare", 0, facts[:20]) + build_rows("pirate", 0, facts[20:])
    tiny.write_jsonl(tmp_path / "train.jsonl", train)
    for split in ("eval", "eval_majority_style", "eval_original_style", "eval_pirate_style"):
        tiny.write_jsonl(tmp_path / f"{split}.jsonl", build_rows("pirate", 1, facts[:9]))
    options = SMALL_OPTIONS | {"epochs": 0, "model": str(gpt2), "data": str(tmp_path)}
    strategies = run_study("style", tmp_path / "out", **options).results["strategies"]
    assert strategies["semantic_bm25"]["top5"]["value"] == pytest.approx(1)
    assert "summed_unseen_styles" in strategies
