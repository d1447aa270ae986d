"""Resolves the loss settings from the flags, the stored run and the model's training run."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from learnscope.data.preferences import is_pair
from learnscope.data.readers import DataSource, get_source_name, read_records
from learnscope.data.rows import get_header_columns, is_conversational
from learnscope.data.values import get_column_value, has_value
from learnscope.errors import LearnscopeError
from learnscope.models.base import ModelWrapper
from learnscope.models.origin import find_finetune_config, find_trainer_args
from learnscope.models.trainer_args import CLASS_KEY
from learnscope.objectives.base import OBJECTIVES, Objective
from learnscope.progress import log
from learnscope.settings.base import LEGACY_LOSS, ReadSettings
from learnscope.storage.run_directory import RUN_FILE, read_run_record

# TRL's configs of the supported trainers, each recognized by an argument that only it has.
_OBJECTIVE_BY_ARGUMENT = {
    "assistant_only_loss": "sft",
    "f_divergence_type": "dpo",
    "desirable_weight": "kto",
    "center_rewards_coefficient": "reward",
    "scale_rewards": "grpo",
}
_MAX_PEEKED_ROWS = 128
_TRAINER_COLUMNS = ("messages", "conversations", "completion", "input_ids")
_OBJECTIVE_FIELDS = ("objective", "beta", "loss_type", "loss_options")
# Arguments that change the loss in a way that no objective implements, with their neutral values.
_UNSUPPORTED_ARGUMENTS = {
    "label_smoothing_factor": 0,
    "ld_alpha": None,
    "f_divergence_type": "reverse_kl",
    "use_weighting": False,
    "rpo_alpha": None,
    "reference_free": False,
    "sync_ref_model": False,
    "top_entropy_quantile": 1,
    "entropy_coef": 0,
    "use_adaptive_entropy": False,
}


def resolve_settings[S: ReadSettings](
    settings_class: type[S],
    options: Mapping[str, Any],
    model: ModelWrapper,
    data: DataSource,
    out: str | Path | None = None,
    trainer_args: Mapping[str, Any] | None = None,
) -> tuple[S, DataSource]:
    """Return the settings, and `data` again, since its first record is read.

    `options` override the loss of the work that is stored in `out`, and that of the model's run.
    """
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    stored = _read_stored_options(out)
    is_legacy = bool(stored) and LEGACY_LOSS.items() <= stored.items()
    if stored and options.get("append"):
        return _parse_settings(settings_class, stored | given), data
    args = None
    with suppress(*[LearnscopeError] * ("objective" in given)):  # it replaces an unreadable file
        args = None if is_legacy else trainer_args or find_trainer_args(model)
    config = None if args else find_finetune_config(model)
    recorded = ReadSettings.extract_options(ReadSettings.from_config(config)) if config else {}
    record, name = None, _get_trainer_objective(args) if args else recorded.get("objective")
    if model.kind != "custom":
        column = (args or {}).get("dataset_text_field")
        recorded |= {"text_column": column} if column not in (None, "text") else {}
        record, data = peek_record(data, settings_class.parse(recorded | given), name)
    source = args[CLASS_KEY].rpartition(".")[2] if args else RUN_FILE
    if name in OBJECTIVES and not OBJECTIVES[name].accepts_row(record):
        if (
            name == "grpo"
            and has_value(record, "prompt")
            and not has_value(record, *_TRAINER_COLUMNS, "chosen")
        ):
            raise LearnscopeError(
                "A GRPO run trains on its rollouts, and these rows are only prompts. Pass the "
                "run's `completions` directory, which log_completions=True writes, as --data."
            )
        log.info("These are not %s rows, so the model's %s does not apply.", name, source)
        recorded, config = {}, None
    elif args:
        recorded = convert_trainer_args(args, record, given) | recorded
    recorded = _select_applicable(recorded, record, given)
    if is_legacy:
        recorded = {name: stored[name] for name in recorded} | LEGACY_LOSS
    elif listed := ", ".join(f"{n}={v}" for n, v in recorded.items() if n not in given):
        log.info("Training settings from the model's %s: %s.", source, listed)
    resolved: dict[str, Any] = recorded | given
    if not (is_legacy or "objective" in recorded or config):
        resolved.setdefault("chat_template", uses_template(resolved.get("objective"), record))
    return _parse_settings(settings_class, resolved), data


def uses_template(objective_name: str | None, record: Any) -> bool:
    """Return the default of `chat_template`. As in TRL, plain preference rows get no template."""
    name = objective_name or _find_implied_objective(record) or "sft"
    return name == "sft" or is_conversational(record)


def _find_implied_objective(record: Any) -> str | None:
    return next((c.name for c in OBJECTIVES.values() if c.priority and c.accepts_row(record)), None)


def peek_record(
    data: DataSource, settings: ReadSettings, objective_name: str | None = None
) -> tuple[Any, DataSource]:
    """Return an early record, of that objective if there is one, and a source with every record."""
    objective_class = OBJECTIVES.get(settings.objective or "sft")
    columns = {*get_header_columns(settings), *getattr(objective_class, "columns", ())}
    records, head = read_records(data, columns), []
    accepts_row = OBJECTIVES.get(objective_name or "", Objective).accepts_row
    for record in islice(records, _MAX_PEEKED_ROWS):
        head.append(record)
        if (not isinstance(record, Mapping | None) or record) and accepts_row(record):
            break
    else:
        record = next(filter(None, head), None)
    return record, chain(head, records) if isinstance(data, Iterator) else data


def _get_trainer_objective(args: Mapping[str, Any]) -> str | None:
    return next((name for key, name in _OBJECTIVE_BY_ARGUMENT.items() if key in args), None)


def convert_trainer_args(
    args: Mapping[str, Any], record: Any, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the options under which rows like `record` have the trainer's loss."""
    name = _get_trainer_objective(args)
    if "loss_type" not in overrides and overrides.get("objective", name) == name:
        _require_supported(args, name, record)
    if name is None:  # the loss depends on the collator, which is not recorded
        return {}
    options = {"objective": name} | _get_truncation_options(args)
    is_renamed = any(key.endswith("_column") for key in overrides.keys() - {"weight_column"})
    # TRL cannot read other columns, so the user formatted those rows in a way that is not recorded.
    is_readable = has_value(record, *_TRAINER_COLUMNS, args.get("dataset_text_field", "text"))
    if name != "sft" or is_readable or is_renamed or isinstance(record, str):
        options |= {
            "loss_mask": _get_loss_mask(args),
            "chat_template": is_conversational(record, overrides),
        }
    objective_class, loss_type = OBJECTIVES[name], args.get("loss_type")
    if loss_type and objective_class.loss_types:
        loss_type = "+".join([loss_type] if isinstance(loss_type, str) else loss_type)
        options["loss_type"] = None if loss_type in ("nll", "chunked_nll") else loss_type
    if objective_class.default_beta is not None:
        options["beta"] = args.get("beta")
    values = dict(args) | {"scale_rewards": args.get("scale_rewards") not in ("none", False)}
    options["loss_options"] = tuple(
        f"{key}={float(values[key]):g}"
        for key, default in objective_class.option_defaults.items()
        if values.get(key) is not None and values[key] != default
    )
    if args.get("chat_template_kwargs"):
        options["chat_template_kwargs"] = json.dumps(args["chat_template_kwargs"])
    return options


def _get_loss_mask(args: Mapping[str, Any]) -> str:
    if args.get("assistant_only_loss"):
        return "generation"
    return "all" if args.get("completion_only_loss") is False else "completion"


def _get_truncation_options(args: Mapping[str, Any]) -> dict[str, Any]:
    if not (max_length := args.get("max_length")):
        return {}
    if args.get("packing") and args.get("packing_strategy", "bfd") != "bfd":
        log.warning("The run split rows between packs. Here each row is scored whole and alone.")
        return {"max_length": max_length}
    mode = "keep_start" if args.get("packing") else args.get("truncation_mode") or "keep_start"
    return {"max_length": max_length, "truncate": True, "truncation_mode": mode}


def _require_supported(args: Mapping[str, Any], objective_name: str | None, record: Any) -> None:
    changed = [
        f"{n}={args[n]}" for n, v in _UNSUPPORTED_ARGUMENTS.items() if args.get(n) not in (None, v)
    ]
    # An experimental trainer's config can subclass a supported one and replace its loss.
    # Plain rows did not train an unknown preference trainer, so they need no refusal.
    is_experimental = args[CLASS_KEY].startswith("trl.experimental." if objective_name else "trl.")
    if is_experimental and (objective_name or _find_implied_objective(record)):
        changed.insert(0, args[CLASS_KEY].rpartition(".")[2])
    if changed:
        raise LearnscopeError(
            f"The model was trained with {changed[0]}, whose loss is not supported. To score the "
            "rows with another loss, pass --objective and --loss-type."
        )


def _select_applicable(
    recorded: dict[str, Any], record: Any, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """Drop defaults, and the settings that belong to other data or to another objective."""
    name, dropped = recorded.get("objective"), set[str]()
    if overrides.get("objective", name) != name:
        dropped = {*_OBJECTIVE_FIELDS, "loss_mask"}
    elif recorded.get("loss_mask") == "text" and is_pair(record):
        dropped = {"loss_mask"}
    columns = (key for key, value in recorded.items() if key.endswith("_column") and value)
    dropped |= {
        key for key in columns if record and get_column_value(record, recorded[key]) is None
    }
    return {
        key: value
        for key, value in recorded.items()
        if value not in (None, getattr(ReadSettings, key)) and key not in dropped
    }


def _parse_settings[S: ReadSettings](settings_class: type[S], options: dict[str, Any]) -> S:
    if isinstance(reference := options.get("reference"), str | Path):
        options["reference"] = get_source_name(reference)
    return settings_class.parse(options)


def _read_stored_options(out: str | Path | None) -> dict[str, Any]:
    if out is None or not (Path(out).expanduser() / RUN_FILE).exists():
        return {}
    config = read_run_record(Path(out).expanduser())["config"]
    return ReadSettings.extract_options(ReadSettings.from_config(config))
