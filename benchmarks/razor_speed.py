"""The full RL's Razor sweep against a baseline fp32 loop. Pass a new output directory.

The baseline loop is timed on one one-epoch run of each method and scaled to the sweep's epochs.
It excludes CKNNA, which the study includes unless you add --no-trajectories.
"""

import copy
import json
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import load_model

from harness import save_results, time_learnscope
from learnscope.settings.studies import RazorSettings
from learnscope.studies.razor import losses, tasks

METHODS = RazorSettings().methods


@torch.no_grad()
def compute_outputs(module: torch.nn.Module, inputs: torch.Tensor) -> list[torch.Tensor]:
    first = module[:2](inputs)
    second = module[2:4](first)
    return [first, second, module[4](second).log_softmax(1)]


@torch.no_grad()
def compute_metrics(base: torch.nn.Module, module: torch.nn.Module, test_sets: list) -> list:
    changes = [b - a for a, b in zip(base.parameters(), module.parameters(), strict=True)]
    metrics = [sum(torch.linalg.matrix_norm(change, 2) for change in changes if change.ndim == 2)]
    metrics += [sum(c.abs().sum() for c in changes), sum(c.square().sum() for c in changes)]
    for inputs, is_correct, (*hidden, log_p) in test_sets:
        *tuned_hidden, log_q = compute_outputs(module, inputs)
        p, q = log_p.exp(), log_q.exp()
        metrics += [(p * (log_p - log_q)).sum(1).mean(), (q * (log_q - log_p)).sum(1).mean()]
        metrics += [(p - q).abs().sum(1).mean(), (p - q).norm(dim=1).mean()]
        metrics.append(is_correct.gather(1, q.argmax(1, keepdim=True)).float().mean())
        for change in (b - a for a, b in zip(hidden, tuned_hidden, strict=True)):
            metrics += [change.abs().mean(), change.square().mean(1).sqrt().mean()]
    return [float(value) for value in metrics]


def time_baseline_epoch(base: torch.nn.Module, fused: bool) -> float:
    inputs, is_correct = tasks.load_task_data("new", True)
    base_logits = compute_outputs(base, inputs)[2]
    test_sets = [tasks.load_task_data(task, False) for task in ("new", "old")]
    test_sets = [(images, mask, compute_outputs(base, images)) for images, mask in test_sets]
    start_time = time.perf_counter()
    for method in METHODS:
        module, batches = copy.deepcopy(base), torch.randperm(len(inputs)).split(tasks.BATCH_SIZE)
        optimizer = torch.optim.AdamW(module.parameters(), 1e-4, weight_decay=0, fused=fused)
        for step, rows in enumerate(batches, 1):
            uniforms = torch.rand(len(rows), losses.GRPO_GROUP_SIZE)
            loss_inputs = is_correct[rows], base_logits[rows], uniforms, module(inputs[rows])
            optimizer.zero_grad()
            losses.compute_method_losses(method, *loss_inputs).mean().backward()
            optimizer.step()
            if step % (len(batches) // 4) == 0:
                compute_metrics(base, module, test_sets)
    return (time.perf_counter() - start_time) / len(METHODS)


if __name__ == "__main__":
    out, base = Path(sys.argv[1]), tasks.build_network()
    if out.exists():
        sys.exit(f"{out} exists, and its finished runs would not be timed.")
    timing = time_learnscope("study", "razor", "--out", out, *sys.argv[2:])
    load_model(base, out / "base" / "model.safetensors")
    epochs = json.loads((out / "results.json").read_text())["checkpoints"] / 4
    results = {
        "flags": sys.argv[2:],
        "epochs": epochs,
        "learnscope_seconds": timing.seconds,
        "plain_seconds": epochs * time_baseline_epoch(base, fused=False),
        "plain_fused_seconds": epochs * time_baseline_epoch(base, fused=True),
    }
    save_results(
        "razor_speed_no_cknna" if "--no-trajectories" in sys.argv else "razor_speed", results
    )
