"""The base class of all settings, and the options for reading rows and running a model."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from annotated_types import Ge, Gt, Le, MinLen

from learnscope.errors import LearnscopeError, summarize_error

PositiveInt = Annotated[int, Gt(0)]
NonNegativeInt = Annotated[int, Ge(0)]
PositiveFloat = Annotated[float, Gt(0)]
NonNegativeFloat = Annotated[float, Ge(0)]
UnitInterval = Annotated[float, Ge(0), Le(1)]
Seeds = Annotated[tuple[NonNegativeInt, ...], MinLen(1)]
PrecisionName = Literal["auto", "fp32", "bf16", "fp16"]
LossMask = Literal["assistant", "text", "completion", "generation", "all"]
TRAINER_MASKS = ("completion", "generation", "all")
LEGACY_LOSS = {"loss_mask": "text", "learn_to_stop": False}
"""The loss of version 0.1, which applies to stored settings that have no `loss_mask`."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    __pydantic_config__ = {"extra": "forbid", "allow_inf_nan": False}  # noqa: RUF012

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        """Validate the names, types and ranges of `options`. A scalar can replace a sequence."""
        from pydantic import TypeAdapter, ValidationError

        values = dict(options)
        for field in fields(cls):
            if isinstance(value := values.get(field.name), Path):
                values[field.name] = str(value)
            elif isinstance(value, str | int | float) and "tuple[" in str(field.type):
                values[field.name] = [value]
        try:
            return TypeAdapter(cls).validate_python(values)
        except ValidationError as error:
            details = error.errors()[0]
            name = details["loc"][0]
            if details["type"] == "unexpected_keyword_argument":
                known = ", ".join(field.name for field in fields(cls))
                raise LearnscopeError(f"Unknown option `{name}`. Choose from: {known}.") from None
            raise LearnscopeError(
                f"Option `{name}` is {details['input']!r}. {details['msg']}."
            ) from None

    @classmethod
    def extract_options(cls, source: "Settings") -> dict[str, Any]:
        """Return this class's options from an instance of a subclass."""
        return {f.name: getattr(source, f.name) for f in fields(cls) if hasattr(source, f.name)}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Parse this class's options from a stored run's `config`, ignoring its other keys."""
        return cls.parse({f.name: config[f.name] for f in fields(cls) if f.name in config})


def read_yaml(path: str | Path) -> dict[str, Any]:
    import yaml

    try:
        options = yaml.safe_load(Path(path).read_bytes()) or {}
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise LearnscopeError(f"Cannot read {path}: {summarize_error(error)}.") from error
    if not isinstance(options, dict):
        raise LearnscopeError(f"{path} must be a YAML mapping, with `name: value` lines.")
    return {str(name).replace("-", "_"): value for name, value in options.items()}


@dataclass(frozen=True, kw_only=True)
class ReadSettings(Settings):
    text_column: str | None = None
    """Column to read as `text`."""
    text_pair_column: str | None = None
    """Column to read as a classifier's `text_pair`."""
    prompt_column: str | None = None
    """Column to read as `prompt`."""
    completion_column: str | None = None
    """Column to read as `completion`."""
    messages_column: str | None = None
    """Column to read as chat `messages`."""
    label_column: str | None = None
    """Column to read as a classifier's `label`."""
    weight_column: str | None = None
    """Column that multiplies each row's loss. Zero excludes a row."""
    max_length: Annotated[int, Ge(4)] | None = None
    """Tokens per window. The default is the model's context."""
    truncate: bool = False
    """Keep only the first window of a long row, instead of scoring all of it."""
    truncation_mode: Literal["keep_start", "keep_end"] = "keep_start"
    """The part of a long row that --truncate keeps."""
    chat_template: bool = True
    """Render a prompt and completion as chat turns when the model has a template."""
    chat_template_kwargs: str | None = None
    """Variables for the chat template, as a JSON object."""
    loss_mask: LossMask = "assistant"
    """The tokens in the sft loss. `assistant` is all that the assistant wrote, and `text` omits
    its reasoning and tool calls. The others are TRL's: its default (`completion`),
    assistant_only_loss (`generation`) and completion_only_loss=False (`all`)."""
    learn_to_stop: bool = True
    """Include the end-of-turn token after each completion or assistant turn in the loss."""
    objective: str | None = None
    """The loss: sft, dpo, kto, reward or grpo. The default is that of the model's training run,
    or else the one that the columns imply."""
    reference: str | None = None
    """The reference model of dpo, kto and grpo. The default is the model before training."""
    beta: NonNegativeFloat | None = None
    """The objective's beta. The default is the training run's, or else TRL's."""
    loss_type: str | None = None
    """The objective's variant, under TRL's name, such as sigmoid, ipo or hinge."""
    loss_options: tuple[str, ...] = ()
    """Further numbers of the objective, each as name=value, such as desirable_weight=2."""

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> Self:
        if not isinstance(options.get("reference"), str | Path):  # a module is passed separately
            options = {**options, "reference": None}
        return super().parse(options)

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        return super().from_config(config if "loss_mask" in config else {**LEGACY_LOSS, **config})


@dataclass(frozen=True, kw_only=True)
class ComputeSettings(Settings):
    device: str | None = None
    """Where to load a named model, such as cpu or cuda:1. The default is a GPU if there is one.
    `auto` distributes its layers over all GPUs."""
    batch_tokens: PositiveInt | None = None
    """Tokens per forward pass. The default depends on the device, and halves if memory runs out."""
