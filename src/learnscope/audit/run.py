"""`learnscope audit`: drift, attribution and optional checks. Each stage is cached."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Unpack

from learnscope import distributed
from learnscope.audit import checks
from learnscope.audit.inputs import AuditInputs, sample_keep_rows
from learnscope.audit.page import render_audit_page
from learnscope.audit.results import Audit, Suspect
from learnscope.audit.stages import Stages
from learnscope.audit.verdict import generate_verdict
from learnscope.data.digests import compute_record_digest
from learnscope.data.examples import filter_usable_rows
from learnscope.data.export import export_rows, get_export_suffix
from learnscope.data.readers import DataSource, get_source_name
from learnscope.drift.alignment import align_vocabularies
from learnscope.drift.measure import resolve_checkpoints
from learnscope.models.load import ModelSource, load_base, load_model
from learnscope.models.matching import match_base
from learnscope.models.task import Task
from learnscope.objectives.encoding import RowEncoder
from learnscope.objectives.recorded import resolve_settings
from learnscope.probe.items import read_items
from learnscope.progress import log
from learnscope.settings.audit import AuditSettings
from learnscope.settings.base import ReadSettings
from learnscope.settings.options import AuditOptions
from learnscope.settings.probe import ProbeSettings
from learnscope.storage.keys import build_settings_key
from learnscope.storage.migrations import resolve_keyed_name
from learnscope.storage.run_directory import RunDirectory, check_output_directory, open_run
from learnscope.storage.stages import remove_stage


def run_audit(
    base: ModelSource,
    tuned: ModelSource | Sequence[ModelSource],
    data: DataSource,
    keep: DataSource | None = None,
    *,
    out: str | Path,
    probe: DataSource | None = None,
    tokenizer: Any = None,
    task: Task | None = None,
    **options: Unpack[AuditOptions],
) -> Audit:
    """Find the regressions from `base` to `tuned`, and attribute them to rows of `data`.

    Args:
        tuned: The tuned model, or checkpoints in training order that end with it.
        keep: Rows whose loss should not increase. The default is text sampled from `base`.
        out: The output directory. A repeated call reuses its finished stages.
        probe: Multiple-choice items to evaluate both models on.
        options: The fields of `AuditSettings`, which are the command's flags.

    Returns:
        The verdict, regressions and suspects, as written to `results.json`.

    Raises:
        LearnscopeError: If an input is invalid, or `out` contains an audit of other inputs.
    """
    settings = AuditSettings.parse(options)
    check_output_directory(out, "audit")
    checkpoints, names = resolve_checkpoints(tuned)
    training_run = checks.find_training_run(checkpoints[-1], settings)
    probe = list(probe) if isinstance(probe, Iterator) else probe
    probe_digest = 0 if probe is None else compute_record_digest(read_items(probe, ProbeSettings()))
    load_options = {"tokenizer": tokenizer, "task": task, "device": settings.device}
    inputs = _load_inputs(base, checkpoints, data, keep, options, out, load_options)
    settings = inputs.settings
    spec = checks.load_training_spec(inputs, training_run) if settings.verify else None
    config = {"base": inputs.base.source_name, "tuned": names, "data": get_source_name(data)}
    config |= {"keep": None if keep is None else get_source_name(keep)} | asdict(settings)
    digests = inputs.compute_digests()
    with (
        distributed.run_locally(),
        open_run(out, "audit", config, digests, resumes_from=("results.json", "parts")) as run,
    ):
        if keep is None:
            run.write_json_lines("sampled-keep.jsonl", inputs.keep_records)
        inputs.log_time_estimate(len(checkpoints))
        stages = Stages(inputs, run.path, [digests, build_settings_key(ReadSettings, settings)])
        drift, summary = stages.run_drift(checkpoints[:-1], load_options)
        findings = stages.run_attribution(summary)
        suspects, verification = findings.suspects, None
        if spec and suspects:
            directory = run.path / "parts"
            directory /= resolve_keyed_name(directory, "{}", stages.key)
            verification = checks.verify_suspects(inputs, spec, suspects, directory)
        audit = Audit(
            verdict=[],
            damage="concentrated" if suspects else "spread" if summary.is_significant else "none",
            **vars(findings),
            keep_rows_worse=summary.regression_count,
            keep_sampled=keep is None,
            drift=drift,
            cleaned=_export_without_suspects(inputs, data, suspects, run),
            probe=None if probe is None else stages.run_probe(probe, probe_digest),
            verification=verification,
        )
        if probe is None:
            remove_stage(run.path / "probe")
        audit.verdict.extend(generate_verdict(audit, len(inputs.rows)))
        run.write_results(audit, render_audit_page(audit, config, run.path / "drift/run/figures"))
    return audit


def _load_inputs(
    base: ModelSource,
    checkpoints: Sequence[ModelSource],
    data: DataSource,
    keep: DataSource | None,
    options: Mapping[str, Any],
    out: str | Path,
    load_options: dict[str, Any],
) -> AuditInputs:
    base = load_base(base, checkpoints, **load_options)
    tuned = load_model(checkpoints[-1], base=base, **load_options)
    settings, data = resolve_settings(AuditSettings, options, tuned, data, out)
    base = base if settings.loss_mask == "text" else match_base(base, tuned)
    if tuned.tokenizer is None and base.tokenizer is not None:  # `save_pretrained` omits it
        tuned = load_model(tuned.module, tokenizer=base.tokenizer)
    align_vocabularies(base, tuned, [])  # raises early if the models are not comparable
    encoder = RowEncoder(base, settings, options.get("reference") or base)
    records = list(encoder.read_records(data))
    rows = filter_usable_rows(encoder.encode(records), get_source_name(data))
    keep = sample_keep_rows(base, settings.seed) if keep is None else keep
    keep_records = list(encoder.query_encoder.read_records(keep, strict=False))
    keep_rows = filter_usable_rows(
        encoder.query_encoder.encode(keep_records), get_source_name(keep)
    )
    if duplicates := {row.text for row in rows if row.text} & {row.text for row in keep_rows}:
        log.warning("%d keep rows are also in --data, which hides regressions.", len(duplicates))
    return AuditInputs(base, tuned, records, rows, keep_records, keep_rows, settings, encoder)


def _export_without_suspects(
    inputs: AuditInputs, data: DataSource, suspects: Sequence[Suspect], run: RunDirectory
) -> str | None:
    is_path = isinstance(data, str | Path)
    if not suspects or (inputs.base.kind == "custom" and not is_path):  # no format for tensors
        return None
    name = f"train-without-suspects{get_export_suffix(data)}"
    remaining_rows = set(range(len(inputs.records))) - {suspect.row for suspect in suspects}
    with run.outputs.open_path(name) as path:
        export_rows(data if is_path else inputs.records, remaining_rows, path, inputs.settings)
    return str(run.path / name)
