"""Cache keys. Stored work is looked up by these, so each format here is permanent."""

from dataclasses import fields
from typing import Any

from learnscope.settings.base import LEGACY_LOSS, ReadSettings, Settings
from learnscope.settings.drift import DriftSettings
from learnscope.settings.probe import CurveSettings, ProbeSettings
from learnscope.settings.train import FinetuneSettings

_READ_FIELDS = (
    "text_column text_pair_column prompt_column completion_column messages_column label_column "
    "max_length truncate chat_template"
)
_CURVE_FIELDS = "methods sizes seeds epochs lr controls"
# These lists are frozen. Any other field enters a key only when it differs from its default.
_KEY_FIELDS: dict[type[Settings], str] = {
    ReadSettings: _READ_FIELDS,
    FinetuneSettings: f"{_READ_FIELDS} device batch_tokens epochs lr seed batch_size schedule "
    "warmup weight_decay adam_eps max_grad_norm dropout lora_rank labels weight_column kl_penalty "
    "replay replay_share learn_to_stop checkpoint_every precision",
    DriftSettings: f"{_READ_FIELDS} device batch_tokens outputs_only data_rows weights fisher "
    "activations similarity fisher_rows similarity_rows neighbours top",
    CurveSettings: _CURVE_FIELDS,
    ProbeSettings: f"{_CURVE_FIELDS} device batch_tokens normalise arguments keywords wordings "
    "question_column choice_columns answer_column answer_format",
}


def build_settings_key(settings_class: type[Settings], settings: Settings) -> dict[str, Any]:
    """Return the values of `settings_class`'s fields that identify a computation.

    A field that is added to the class does not change the key while it has its default value.
    The reference is identified by its fingerprint, and not here.
    """
    key = {name: getattr(settings, name) for name in _KEY_FIELDS[settings_class].split()}
    for field in sorted(fields(settings_class), key=lambda field: field.name):
        omitted_value = LEGACY_LOSS.get(field.name, field.default)
        if field.name not in (*key, "reference") and getattr(settings, field.name) != omitted_value:
            key[field.name] = getattr(settings, field.name)
    return key
