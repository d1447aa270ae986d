import copy
import random

import pytest
import torch
from torch.nn import functional as F

import tiny
from learnscope import load_model, run_probe, run_study
from learnscope.data.digests import compute_record_digest
from learnscope.probe import curves, heads
from learnscope.probe.fit import HeadTrainingSpec, train_heads
from learnscope.probe.items import Item, read_items
from learnscope.probe.learners import Learner
from learnscope.settings.probe import PAPER_SIZES, ProbeSettings
from learnscope.stats import Estimate
from learnscope.storage.serialization import compute_json_digest


def generate_items(count, seed):
    """Return items whose answer is red after `cat` and blue after `dog`."""
    rng = random.Random(seed)
    return [
        {
            "question": f"{filler} {animal} [MASK]",
            "choices": rng.sample(["red", "blue"], 2),
            "answer": color,
            "arguments": [animal],
        }
        for filler in tiny.generate_sentences(count, seed, max_words=4)
        for animal, color in [rng.choice([("cat", "red"), ("dog", "blue")])]
    ]


@pytest.mark.parametrize("is_mlp", [True, False])
def test_train_heads_on_cached_vectors_matches_full_forward_passes(is_mlp):
    module = tiny.build_module("bert", tie_word_embeddings=False)
    tokenizer, settings = tiny.build_tokenizer("both"), ProbeSettings()
    items, spec = read_items(generate_items(40, 0), settings), HeadTrainingSpec(36, (3, 7), 2, 1e-2)
    with torch.no_grad():
        learner = Learner(load_model(module, tokenizer=tokenizer), settings)
        scored = learner.score_items(items, capture_vectors=True)
        cached = heads.ClozeHeads(learner.head, scored.tokens.unique(), (3, 7), is_mlp)
        scorer = cached.build_scorer(scored)
        train_heads(cached, scorer, scored.answers, scored.usable_indices, spec)
        actual = scorer(scored.usable_indices.expand(2, -1))[1].log_softmax(1)

    baseline = copy.deepcopy(module)
    trained = baseline.cls if is_mlp else baseline.cls.predictions.decoder
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in trained.parameters()]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98))

    def compute_logits(item):
        ids = tokenizer(item.question.replace(" [MASK]", "<mask>"), return_tensors="pt").input_ids
        return baseline(ids).logits[0, -2, [tokenizer(f" {c}").input_ids[1] for c in item.choices]]

    schedule, indices = spec.sample_items(40, 7)
    for step in range(schedule.step_count):
        batch = [items[index] for index in indices[schedule.get_batch(step)]]
        optimizer.zero_grad()
        F.cross_entropy(
            torch.stack([compute_logits(i) for i in batch]), torch.tensor([i.answer for i in batch])
        ).backward()
        for group in optimizer.param_groups:
            group["lr"] = schedule.get_learning_rate(step)
        optimizer.step()
    tiny.assert_close(
        actual, torch.stack([compute_logits(item) for item in items]).log_softmax(1), 1e-3
    )
    assert (actual - scored.choice_log_probs).abs().max() > 0.05


@pytest.mark.parametrize(
    ("family", "method"),
    [("bert", "mlp"), ("gpt2", "mlp"), ("gemma2", "linear"), ("gpt2", "qa"), ("bert", "qa-full")],
)
def test_run_probe_learns_easy_task_with_each_method(family, method):
    module, lr = tiny.build_module(family), 3e-3 if method == "qa-full" else 2e-2
    snapshot = tiny.snapshot_module(module)
    options = {
        "methods": [method],
        "sizes": [8, 300, 999],
        "seeds": [0, 1],
        "lr": lr,
        "epochs": 8,
        "controls": [],
    }
    (curve,) = run_probe(
        module,
        generate_items(60, 1),
        generate_items(400, 0),
        tokenizer=tiny.build_family_tokenizer(family),
        **options,
    ).curves
    assert curve.sizes == [8, 300]
    assert curve.max > 0.8
    assert tiny.snapshot_module(module) == snapshot


def test_run_probe_computes_controls_and_writes_figure(tmp_path):
    controls = ["no-language", "no-language-tested", "perturbed", "random-encoder"]
    options = {
        "sizes": [20, 60],
        "seeds": [0, 1],
        "keywords": ["cat", "dog"],
        "controls": controls,
        "lr": 0.02,
        "epochs": 10,
    }
    result = run_probe(
        tiny.build_module(),
        generate_items(60, 1),
        generate_items(90, 0),
        tokenizer=tiny.build_tokenizer(),
        out=tmp_path,
        **options,
    )
    by_name = {curve.name: curve for curve in result.curves}
    assert set(by_name) == {"mlp", "linear", *(f"mlp, {control}" for control in controls)}
    assert by_name["mlp, no-language"].max == 1
    assert by_name["mlp, perturbed"].language_sensitivity > 0.15
    assert (tmp_path / "figures/curves-0.png").exists()


def test_compute_size_weights_matches_paper():
    assert curves.compute_size_weights(PAPER_SIZES) == pytest.approx(
        [0.23, 0.2, 0.17, 0.14, 0.11, 0.08, 0.07]
    )


@pytest.mark.parametrize(
    ("zero_shot", "means", "expected"),
    [
        (0.9, [0.9, 0.9], "Known beforehand"),
        (0.5, [0.8, 0.9], "Quickly learned"),
        (0.5, [0.5, 0.9], "Slowly learned"),
        (0.5, [0.5, 0.52], "Not learned"),
    ],
)
def test_build_verdict_classifies_curve(zero_shot, means, expected):
    curve = curves.build_curve("mlp", None, [125, 4000], torch.tensor([means, means]).T)
    assert curves.build_verdict(Estimate(zero_shot), 0.5, [curve]).startswith(f"{expected}:")


def test_hashed_dataclasses_keep_their_stored_digests():
    item, spec = Item(0, "a [MASK]", ("b", "c"), 1, ("a",)), HeadTrainingSpec(8, (0, 1), 4, 0.001)
    assert compute_record_digest([item]) == 14863356790466444162
    assert compute_json_digest([item, spec]) == "86b09f8116e22eac"


def test_olmpics_study_generates_ages_and_skips_missing_model(tmp_path, monkeypatch):
    def raise_network_error(*_, **__):
        raise OSError("no network")

    model = tiny.save_model(tmp_path / "model", "bert", max_position_embeddings=128)
    monkeypatch.delenv("LEARNSCOPE_DATA", raising=False)
    monkeypatch.setattr("learnscope.studies.olmpics.tasks._download_split", raise_network_error)
    options = {
        "models": [str(tmp_path / "absent"), str(model)],
        "sizes": [16],
        "seeds": [0],
        "controls": [],
    }
    results = run_study("olmpics", tmp_path / "out", **options).results
    assert list(results["not_run"]) == [str(tmp_path / "absent")]
    assert len(results["tasks"]["age"][0]["wordings"]) == 3
    assert (tmp_path / "out/figures/age-map.png").exists()
    assert ["Model", "Wording", "Accuracy"] in [table["header"] for table in results["tables"]]


def test_olmpics_argument_patterns_match_real_items(get_external_data_path):
    from learnscope.studies.olmpics.tasks import TASKS, load_task

    for name, task in TASKS.items():
        dev = load_task(name, str(get_external_data_path("olmpics")))[1]
        items = read_items(dev, ProbeSettings(arguments=task.arguments))
        assert sum(bool(item.arguments) for item in items) >= 0.98 * len(items), name
