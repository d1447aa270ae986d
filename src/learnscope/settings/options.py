"""The keyword arguments of the public functions, for type checkers and editors.

Each class has the fields of the settings class of the same name, which holds their defaults and
documentation. A test keeps the two equal.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict

from learnscope.settings.base import LossMask, PrecisionName
from learnscope.settings.index import GradientKind
from learnscope.settings.probe import Control
from learnscope.settings.probe import Method as CurveMethod
from learnscope.settings.score import Method
from learnscope.settings.train import Schedule


class ReadOptions(TypedDict, total=False):
    text_column: str | None
    text_pair_column: str | None
    prompt_column: str | None
    completion_column: str | None
    messages_column: str | None
    label_column: str | None
    weight_column: str | None
    max_length: int | None
    truncate: bool
    truncation_mode: Literal["keep_start", "keep_end"]
    chat_template: bool
    chat_template_kwargs: str | None
    loss_mask: LossMask
    learn_to_stop: bool
    objective: str | None
    reference: Any
    beta: float | None
    loss_type: str | None
    loss_options: str | Sequence[str]


class ComputeOptions(TypedDict, total=False):
    device: str | None
    batch_tokens: int | None


class IndexOptions(ComputeOptions, ReadOptions, total=False):
    projection_dim: int
    precision: PrecisionName
    modules: str | Sequence[str]
    exclude_modules: str | Sequence[str]
    seed: int
    gradient: GradientKind
    bits: Literal[8, 16]
    append: bool


class SearchOptions(TypedDict, total=False):
    top: int
    rerank: int | None
    approximate: bool
    harmful: bool
    score: Literal["cosine", "dot", "bm25"]
    combine: Literal["each", "mean", "max"]
    sum_by: str | None
    explain: bool
    modules: str | Sequence[str]
    ignore_style: str | None
    gradient: GradientKind | None
    balance_groups: str | None
    rollout_baseline: bool
    remove_groups: str | None
    remove_pairs: str | Path | None
    pair_components: int
    precondition: Literal["rows", "queries", "mix", "none"]
    precondition_queries: str | Path | None
    query_share: float
    sides: Literal["both", "query"]
    damping: float
    moments: Literal["auto", "full", "factored"]
    key_column: str | None
    group_column: str | None


class ScoreOptions(ComputeOptions, ReadOptions, total=False):
    method: Method
    damping: float | None
    steps: int
    fit_tokens: int
    factors: str | Path | None
    run: str | Path | None
    projection_dim: int
    modules: str | Sequence[str]
    exclude_modules: str | Sequence[str]
    precision: PrecisionName
    memory: float | None
    seed: int
    top: int


class ValidateOptions(TypedDict, total=False):
    retrains: int
    leave_out: float
    remove: float | Sequence[float]
    removal_queries: int
    seed: int
    device: str | None


class SelectOptions(TypedDict, total=False):
    top: int | None
    share: float | None
    harmful: bool
    query: int | Sequence[int]
    combine: Literal["mean", "max"]
    text_column: str | None
    drop: bool


class DriftOptions(ComputeOptions, ReadOptions, total=False):
    outputs_only: bool
    data_rows: int | None
    weights: bool
    fisher: bool
    activations: bool
    similarity: bool
    fisher_rows: int | None
    similarity_rows: int
    neighbours: int
    top: int


class AuditOptions(ComputeOptions, ReadOptions, total=False):
    top: int
    seed: int
    verify: bool
    run: str | Path | None
    epochs: int | None
    lr: float | None
    batch_size: int | None
    lora_rank: int | None


class FinetuneOptions(ComputeOptions, ReadOptions, total=False):
    epochs: int
    lr: float
    seed: int
    batch_size: int
    schedule: Schedule
    warmup: float
    weight_decay: float
    adam_eps: float
    max_grad_norm: float | None
    dropout: bool
    lora_rank: int | None
    labels: str | Sequence[str]
    kl_penalty: float
    replay: str | Path | None
    replay_share: float
    checkpoint_every: int | None
    precision: PrecisionName


class CurveOptions(TypedDict, total=False):
    methods: CurveMethod | Sequence[CurveMethod] | None
    sizes: int | Sequence[int]
    seeds: int | Sequence[int]
    epochs: int
    lr: float | None
    controls: Control | Sequence[Control] | None


class ProbeOptions(ComputeOptions, CurveOptions, total=False):
    normalise: Literal["sum", "mean"]
    arguments: str | None
    keywords: str | Sequence[str]
    wordings: str | Sequence[str]
    question_column: str | None
    choice_columns: str | Sequence[str]
    answer_column: str | None
    answer_format: Literal["auto", "text", "letter", "index", "one-based"]
