import copy
import json
import math

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import tiny
from learnscope import LearnscopeError, finetune, load_model, measure_drift
from learnscope.drift.fisher import compute_diagonal_fisher
from learnscope.drift.weights import compute_spectral_norm

TEXTS = [*tiny.generate_sentences(12), " cat dog" * 50]
TOKENIZER = tiny.build_tokenizer()


def perturb_module(module, scale=0.02, seed=1):
    perturbed = copy.deepcopy(module)
    torch.manual_seed(seed)
    for parameter in perturbed.parameters():
        parameter.data += scale * torch.randn_like(parameter)
    return perturbed


def run_drift(base, tuned, data=TEXTS, **options):
    return measure_drift(base, tuned, data, **{"tokenizer": TOKENIZER} | options)


def compute_log_probabilities(module, tokenizer, texts):
    """Return fp64 log-probabilities from the module's logits, and the targets."""
    model = load_model(copy.deepcopy(module).double(), tokenizer=tokenizer)
    segments = [segment for example in tiny.encode(model, texts) for segment in example.segments]
    with torch.no_grad():
        logits = [
            model.module(torch.tensor(s.inputs)[None]).logits[0][s.targets >= 0] for s in segments
        ]
    targets = np.concatenate([segment.targets[segment.targets >= 0] for segment in segments])
    return torch.cat(logits).log_softmax(1), torch.tensor(targets)


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2", "bert"])
@pytest.mark.parametrize("scale", [0.05, 2e-4])
def test_output_metrics_match_definitions(family, scale):
    base, tokenizer = tiny.build_module(family), tiny.build_family_tokenizer(family)
    tuned = perturb_module(base, scale)
    (log_p, targets), (log_q, _) = (
        compute_log_probabilities(m, tokenizer, TEXTS) for m in (base, tuned)
    )
    p, q = log_p.exp(), log_q.exp()
    expected = {
        "forward_kl": (p * (log_p - log_q)).sum(1),
        "reverse_kl": (q * (log_q - log_p)).sum(1),
        "total_variation": (p - q).abs().sum(1) / 2,
        "distribution_l2": (p - q).norm(dim=1),
        "tuned_loss": F.nll_loss(log_q, targets),
        "base_perplexity": F.nll_loss(log_p, targets).exp(),
        "top_agreement": (p.argmax(1) == q.argmax(1)).double(),
        "tuned_accuracy": (q.argmax(1) == targets).double(),
    }
    actual = run_drift(base, tuned, tokenizer=tokenizer, outputs_only=True).data
    for name, values in expected.items():
        assert getattr(actual, name) == pytest.approx(values.mean().item(), rel=2e-3), name
    tiny.assert_close(actual.per_prediction["forward_kl"], expected["forward_kl"], 1e-2)
    assert actual.most_changed_tokens[0].change == pytest.approx(
        expected["forward_kl"].max().item(), 1e-2
    )
    low, high = actual.intervals["forward_kl"]
    assert low < actual.forward_kl < high


def test_weight_and_activation_metrics_match_definitions():
    base, rows = tiny.build_mlp(), tiny.generate_points(40)
    tuned, inputs = perturb_module(base), torch.stack([row[0] for row in rows])
    actual = measure_drift(base, tuned, rows)
    changes = [b - a for a, b in zip(base.parameters(), tuned.parameters(), strict=True)]
    hidden = tuned[:2](inputs) - base[:2](inputs)
    expected = [
        torch.cat([change.flatten() for change in changes]).abs().mean(),
        sum(torch.linalg.matrix_norm(change, 2) for change in changes if change.ndim == 2),
        hidden.abs().mean(),
        hidden.square().mean(1).sqrt().mean(),
    ]
    measured = [actual.weights.l1, actual.weights.spectral_norm]
    measured += [actual.data.activation_l1, actual.data.activation_l2]
    assert measured == pytest.approx([value.item() for value in expected], rel=1e-4)
    matrix = torch.randn(300, 200)
    assert compute_spectral_norm(matrix) == pytest.approx(
        torch.linalg.matrix_norm(matrix, 2).item(), 1e-4
    )


def test_diagonal_fisher_samples_labels_from_model():
    module, inputs = tiny.build_mlp(), torch.randn(20) * 3
    model, log_p = load_model(module), module(inputs).log_softmax(0)
    expected = sum(
        value.exp().detach()
        * torch.autograd.grad(value, module[2].weight, retain_graph=True)[0] ** 2
        for value in log_p
    )
    actual = compute_diagonal_fisher(model, tiny.encode(model, [(inputs, 0)] * 1500))
    tiny.assert_close(actual["2.weight"], expected, 0.08)


def test_drift_is_zero_for_same_model_with_dropout():
    module = tiny.build_module(resid_pdrop=0.5).train()
    snapshot = tiny.snapshot_module(module)
    actual = run_drift(module, module)
    metric_names = ("forward_kl", "reverse_kl", "total_variation", "fisher_l2", "activation_l2")
    assert [getattr(actual.data, name) for name in metric_names] == [0] * 5
    assert (actual.weights.l1, actual.data.cknna) == (0, pytest.approx(1))
    assert tiny.snapshot_module(module) == snapshot


@pytest.mark.parametrize(
    "lora_options", [{}, {"use_dora": True}, {"modules_to_save": ["norm"]}], ids=str
)
def test_adapter_drift_matches_merged_copy(lora_options):
    base = tiny.build_module("llama")
    unwrapped = copy.deepcopy(base)
    adapter = get_peft_model(base, LoraConfig(r=2, init_lora_weights=False, **lora_options))
    for parameter in adapter.parameters():
        parameter.data += 0.1 * parameter.requires_grad
    snapshot = tiny.snapshot_module(adapter)
    expected = run_drift(unwrapped, copy.deepcopy(adapter).merge_and_unload())
    assert run_drift(adapter, adapter).data.forward_kl == 0
    for base_module in (base, unwrapped):  # peft has changed `base` in place
        actual = run_drift(base_module, adapter)
        assert actual.data.get_scalars() == pytest.approx(
            expected.data.get_scalars(), rel=1e-3, abs=1e-6
        )
        assert actual.weights.spectral_norm == pytest.approx(expected.weights.spectral_norm, 1e-3)
    assert expected.data.forward_kl > 1e-4
    assert tiny.snapshot_module(adapter) == snapshot


def test_saved_adapter_shares_storage_with_base(tmp_path, gpt2):
    tuned = finetune(gpt2, TEXTS, tmp_path, lora_rank=2, lr=1e-2, epochs=1)
    base = load_model(gpt2)
    adapter = load_model(tuned.path, base=base)
    data_pointers = {
        p.data_ptr() for name, p in adapter.module.named_parameters() if "lora_" not in name
    }
    assert data_pointers == {parameter.data_ptr() for parameter in base.module.parameters()}
    assert measure_drift(gpt2, tuned.path, TEXTS).data.forward_kl > 0


@pytest.mark.parametrize(("family", "head"), [("gpt2", {}), ("bert", {"head": "classifier"})])
def test_metrics_ignore_batch_padding(family, head):
    base, tokenizer = tiny.build_module(family, **head), tiny.build_family_tokenizer(family)
    texts = [" cat" * 3, " dog" * 30, " sky is" * 9, " a mat" * 4, " big" * 7]
    batched, unbatched = (
        run_drift(base, perturb_module(base), texts, tokenizer=tokenizer, batch_tokens=n).data
        for n in (999, 1)
    )
    assert batched.activation_l2 > 0 and batched.cka > 0
    assert batched.get_scalars() == pytest.approx(unbatched.get_scalars(), rel=1e-4)


def build_constant_model(logits):
    layer = nn.Linear(1, len(logits))
    layer.weight.data.zero_()
    layer.bias.data = torch.tensor(logits)
    return layer


@pytest.mark.parametrize("logit_margin", [100.0, 1000.0])
def test_kl_is_exact_for_saturated_logits(logit_margin):
    actual = measure_drift(
        build_constant_model([0, -logit_margin]),
        build_constant_model([-logit_margin, 0]),
        [(torch.ones(1), 0)],
    ).data
    assert (actual.forward_kl, actual.reverse_kl, actual.total_variation) == pytest.approx(
        (logit_margin, logit_margin, 1)
    )


def test_single_logit_is_treated_as_binary_classifier():
    actual = measure_drift(
        build_constant_model([0.0]), build_constant_model([1.0]), [(torch.ones(1), 1)]
    ).data
    assert (actual.base_loss, actual.tuned_accuracy) == pytest.approx((math.log(2), 1))
    assert actual.total_variation == pytest.approx(1 / (1 + math.exp(-1)) - 0.5)


def test_drift_ignores_vocabulary_padding():
    base = tiny.build_module()
    padded = copy.deepcopy(base)
    padded.resize_token_embeddings(384)
    actual = run_drift(base, padded, fisher=False)
    assert (actual.data.forward_kl, actual.weights.l1) == (pytest.approx(0, abs=1e-7), 0)


def test_added_tokens_make_reverse_kl_undefined():
    base, extended_tokenizer = tiny.build_module(), tiny.build_tokenizer()
    tuned = copy.deepcopy(base)
    extended_tokenizer.add_tokens([f"<new{n}>" for n in range(330 - len(extended_tokenizer))])
    tuned.resize_token_embeddings(330)
    models = load_model(base, tokenizer=TOKENIZER), load_model(tuned, tokenizer=extended_tokenizer)
    actual, vocabulary_size = measure_drift(*models, TEXTS), len(TOKENIZER)
    log_p, log_q = (
        compute_log_probabilities(m, TOKENIZER, TEXTS)[0][:, :vocabulary_size]
        for m in (base, tuned)
    )
    log_p = log_p.log_softmax(1)
    assert actual.data.forward_kl == pytest.approx(
        (log_p.exp() * (log_p - log_q)).sum(1).mean().item(), 1e-3
    )
    assert actual.data.reverse_kl is None
    assert "only in the tuned one" in actual.notes[0]
    with pytest.raises(LearnscopeError, match="split row 1 differently"):
        measure_drift(*models, ["the cat", "the <new1> cat"])


def test_drift_compares_only_outputs_for_different_depths():
    actual = run_drift(tiny.build_module(), tiny.build_module(num_hidden_layers=1))
    assert actual.data.forward_kl > 0
    assert (actual.weights, actual.data.cka, len(actual.notes)) == (None, None, 2)


def test_classifier_drift_aligns_classes_by_name_without_labels():
    base = tiny.build_module("bert", head="classifier", id2label={0: "no", 1: "yes"})
    swapped = copy.deepcopy(base)
    swapped.config.id2label = {0: "yes", 1: "no"}
    for parameter in swapped.classifier.parameters():
        parameter.data = parameter.data.flip(0)
    actual = run_drift(base, swapped, tokenizer=tiny.build_tokenizer("both")).data
    assert (actual.forward_kl, actual.base_loss) == (pytest.approx(0, abs=1e-7), None)


def test_drift_does_not_allocate_full_logits():
    class AllocationTracker(TorchDispatchMode):
        max_numel = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            output = function(*args, **(kwargs or {}))
            self.max_numel = max(self.max_numel, output.numel() if torch.is_tensor(output) else 0)
            return output

    base = tiny.build_module(vocab_size=150_000, max_position_embeddings=512)
    with AllocationTracker() as tracker:
        measure_drift(
            base, perturb_module(base), [{"input_ids": list(range(500))}], outputs_only=True
        )
    assert tracker.max_numel <= 1 << 24 < 499 * 150_000


def test_drift_upcasts_fp16_and_rejects_non_finite_outputs():
    base = tiny.build_module().half()
    base.transformer.h[0].mlp.c_proj.weight.data *= 60_000
    assert math.isfinite(run_drift(base, perturb_module(base)).data.forward_kl)
    overflowed = copy.deepcopy(base)
    overflowed.transformer.h[0].mlp.c_proj.weight.data *= 60_000
    with pytest.raises(LearnscopeError, match="not finite"):
        run_drift(base, overflowed)


@pytest.mark.parametrize("content", ["", "a\n"])
def test_drift_command_rejects_data_without_targets(tmp_path, gpt2, cli, content):
    (tmp_path / "rows.txt").write_text(content)
    message = cli("drift", gpt2, gpt2, "--data", tmp_path / "rows.txt", fails=True)
    assert "Nothing can be scored" in message


def test_trajectory_reuses_base_forward_passes():
    base = tiny.build_module()
    checkpoints = [perturb_module(base, scale) for scale in (0.01, 0.02, 0.03)]
    expected = [run_drift(base, checkpoint).data.get_scalars() for checkpoint in checkpoints]
    assert [
        point.data.get_scalars() for point in run_drift(base, checkpoints).trajectory
    ] == expected
    base_calls = []
    base.transformer.h[0].register_forward_hook(lambda *_: base_calls.append(1))
    run_drift(base, checkpoints[0], fisher=False)
    single_checkpoint_count = len(base_calls)
    base_calls.clear()
    run_drift(base, checkpoints, fisher=False)
    assert len(base_calls) == single_checkpoint_count > 0


def test_drift_command_writes_results_and_report(tmp_path, gpt2, cli):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", [*TEXTS[:5], None, "<script>cat</script>"])
    tuned, out = finetune(gpt2, data, tmp_path / "tuned", lr=1e-2, epochs=2), tmp_path / "out"
    actual = cli(
        "drift", gpt2, *tuned.checkpoints, "--data", data, "--keep", data, "--out", out, "--json"
    )
    assert actual["keep"]["forward_kl"] == actual["trajectory"][1]["data"]["forward_kl"] > 0
    assert actual["data"]["loss_change"] < 0 < actual["weights"]["l1"]
    rows = [json.loads(line)["row"] for line in (out / "data_rows.jsonl").read_text().splitlines()]
    assert rows == [0, 1, 2, 3, 4, 6]
    assert "<script" not in (out / "report.html").read_text()
    assert "Forward KL" in cli("drift", gpt2, tuned.path, "--data", data)
