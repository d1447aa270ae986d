"""Pretraining, the sweep and the report, together or one at a time."""

from dataclasses import asdict
from pathlib import Path

from safetensors.torch import save_model

from learnscope.errors import LearnscopeError, import_extra
from learnscope.report.sections import Section, Table
from learnscope.settings.studies import RazorSettings
from learnscope.storage.atomic import atomic_path, read_json, write_json
from learnscope.storage.run_directory import RunDirectory
from learnscope.storage.stages import compute_files_digest, run_stage
from learnscope.studies.razor import analysis, plots
from learnscope.studies.razor.measure import CheckpointEvaluator
from learnscope.studies.razor.sweep import list_run_configs, run_sweep
from learnscope.studies.razor.tasks import pretrain_network
from learnscope.studies.runner import StudyReport

_SIZE_OPTIONS = ("train_images", "test_images", "probe_images")
_FIXED_OPTIONS = ("seed", "pretraining_epochs", "bf16", *_SIZE_OPTIONS, "trajectories")
_COLUMNS = ("method", "schedule", "epochs", "lr", "accuracy_new", "accuracy_old", "forward_kl_new")


def execute_study(settings: RazorSettings, directory: RunDirectory) -> StudyReport:
    project = settings.wandb_project
    wandb = import_extra("wandb", "Logging to Weights & Biases") if project else None
    runs_directory, options_path = directory.path / "runs", directory.path / "sweep.json"
    if settings.only in ("plots", "trajectories"):
        runs = [read_json(path) for path in sorted(runs_directory.glob("[!.]*.json"))]
        return _build_report(settings, directory, runs, {})
    fixed_options = {name: getattr(settings, name) for name in _FIXED_OPTIONS}
    if any(runs_directory.glob("*.json")) and read_json(options_path) != fixed_options:
        raise LearnscopeError(
            f"{runs_directory} contains runs with other settings, which {options_path.name} lists. "
            "Choose another --out."
        )
    write_json(options_path, fixed_options)
    base_key = [settings.seed, settings.pretraining_epochs]
    base = run_stage(
        directory.path / "base", base_key, lambda path: _write_base_model(settings, path)
    )
    inputs = {"base": compute_files_digest(base, "*.safetensors")}
    if settings.only == "pretrain":
        return _build_table_report("Pretrained model", [read_json(base / "accuracy.json")], inputs)
    configs = list_run_configs(settings)
    for config in run_sweep(configs, base / "model.safetensors", runs_directory, settings):
        if wandb:
            metadata = {"project": project, "name": config.name, "config": asdict(config)}
            with wandb.init(**metadata, dir=directory.path) as wandb_run:
                for checkpoint in read_json(runs_directory / f"{config.name}.json")["checkpoints"]:
                    wandb_run.log(checkpoint)
    runs = [read_json(path) for path in sorted(runs_directory / f"{c.name}.json" for c in configs)]
    return _build_report(settings, directory, runs, inputs)


def _write_base_model(settings: RazorSettings, directory: Path) -> None:
    module = pretrain_network(settings.seed, settings.pretraining_epochs)
    with atomic_path(directory / "model.safetensors") as partial:
        save_model(module, str(partial))
    metrics = CheckpointEvaluator(module, RazorSettings(trajectories=False)).compute_metrics(module)
    accuracies = {name: metrics[name] for name in ("accuracy_new", "accuracy_old")}
    write_json(directory / "accuracy.json", accuracies)


def _build_table_report(title: str, records: list[dict], inputs: dict) -> StudyReport:
    header = [name for name in _COLUMNS if name in records[0]]
    rows = [[f"{r[n]:.4g}" if isinstance(r[n], float) else r[n] for n in header] for r in records]
    sections = [Section(title, tables=[Table(title, header, rows)])]
    return StudyReport("RL's Razor", {"runs": records}, sections, inputs)


def _build_report(
    settings: RazorSettings, directory: RunDirectory, runs: list[dict], inputs: dict
) -> StudyReport:
    if not runs:
        raise LearnscopeError(f"{directory.path} has no finished runs. Repeat without --only.")
    directory.write_json_lines("metrics.jsonl", analysis.list_checkpoints(runs))
    if settings.only == "finetune":
        last_checkpoints = analysis.list_checkpoints(runs, last_only=True)
        return _build_table_report("Last checkpoints", last_checkpoints, inputs)
    summary, sections = analysis.summarize_runs(runs), []
    directory.write_json("summary.json", summary)
    if settings.only != "trajectories":
        sections.append(plots.build_forgetting_section(runs, summary))
        sections.append(plots.build_predictor_section(summary["predictors"]))
    if settings.only != "plots" and "cknna_old" in runs[0]["checkpoints"][0]:
        directory.write_json("trajectories.json", analysis.build_trajectories(runs))
        sections.append(plots.build_trajectory_section(runs, settings.probe))
    return StudyReport("RL's Razor", summary, sections, inputs)
