"""Options of the studies. `QUICK` has the overrides that `--quick` applies."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, get_args

from annotated_types import Ge, MinLen

from learnscope.settings.base import (
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Seeds,
    Settings,
    UnitInterval,
)
from learnscope.settings.calculator import Format
from learnscope.settings.probe import CurveSettings
from learnscope.settings.train import Schedule

OlmpicsTask = Literal[
    "age", "size", "antonym", "always-never", "taxonomy", "multi-hop", "property", "encyclopedic"
]
RazorMethod = Literal["sft1", "sft2", "oracle", "grpo", "grpo_kl"]
Ablation = Literal["convolution", "tally", "opening", "bag_drills"]
StyleStage = Literal["data", "model", "index", "queries", "scores"]


@dataclass(frozen=True, kw_only=True)
class StyleSettings(Settings):
    QUICK: ClassVar[dict[str, Any]] = {
        "seeds": (0,),
        "people": 100,
        "test_queries": 100,
        "dev_queries": 40,
        "pairs": 200,
    }

    model: str = "EleutherAI/pythia-14m"
    """The model or adapter to fine-tune."""
    epochs: NonNegativeInt = 10
    """Style dominates the gradients only after the facts are learned. 0 skips fine-tuning."""
    lr: PositiveFloat = 1e-3
    """Peak learning rate."""
    lora_rank: PositiveInt | None = None
    """Train a LoRA of this rank instead of all weights."""
    seeds: Seeds = (0, 1, 2)
    """Each seed determines the facts, wording, training run and projection."""
    people: Annotated[int, Ge(5)] = 250
    """Synthetic people, with four facts each and two training rows per fact."""
    minority_share: UnitInterval = 0.05
    """Fraction of the facts trained in pirate style."""
    test_queries: PositiveInt = 250
    """Facts in the test split."""
    dev_queries: PositiveInt = 100
    """Facts in the development split, on which k is selected."""
    pairs: PositiveInt = 500
    """Training sentences paraphrased into the other style, to fit the principal components."""
    components: Annotated[tuple[PositiveInt, ...], MinLen(1)] = (4, 16, 32, 64, 100, 128)
    """The values of k, the number of principal components, to sweep."""
    projection_dim: PositiveInt = 16
    """The sketch size P for the original study's strategies."""
    reword_with: str | None = None
    """A language model that paraphrases instead of the grammar, such as Qwen/Qwen3-8B-Base."""
    data: str | None = None
    """A directory or Hub dataset in the layout of EleutherAI/bergson-asymmetric-style."""
    from_stage: StyleStage | None = None
    """Recompute this stage and the later ones, even if they are cached."""


@dataclass(frozen=True, kw_only=True)
class RazorSettings(Settings):
    QUICK: ClassVar[dict[str, Any]] = {
        "lr_count": 4,
        "schedules": ("cosine",),
        "epochs": (1,),
        "test_images": 4000,
        "probe_images": 1000,
    }

    only: Literal["pretrain", "finetune", "plots", "trajectories"] | None = None
    """Run one phase. `plots` and `trajectories` plot the runs that --out contains."""
    methods: Annotated[tuple[RazorMethod, ...], MinLen(1)] = get_args(RazorMethod)
    """The sweep runs every combination of method, learning rate, schedule and epochs."""
    lr_count: PositiveInt = 15
    """The number of learning rates, log-spaced from 3e-6 to 1e-3."""
    lrs: tuple[PositiveFloat, ...] = ()
    """Explicit learning rates, instead of --lr-count."""
    schedules: Annotated[tuple[Schedule, ...], MinLen(1)] = ("constant", "cosine")
    """Learning rate schedules, each after a 10% warm-up."""
    epochs: Annotated[tuple[PositiveInt, ...], MinLen(1)] = (1, 2)
    """Fine-tuning epoch counts."""
    pretraining_epochs: PositiveInt = 5
    """Pretraining epochs, over 500 images of each task."""
    seed: NonNegativeInt = 0
    """Seed for the base model, the data order and the sampling."""
    train_images: Annotated[int, Ge(256)] = 60_000
    """MNIST images to fine-tune on."""
    test_images: Annotated[int, Ge(16)] = 10_000
    """Images of each task to evaluate on."""
    trajectories: bool = True
    """Measure CKNNA at every checkpoint, for all three probes."""
    probe_images: Annotated[int, Ge(16)] = 2000
    """The number of images for CKNNA."""
    probe: Literal["old", "new", "both"] = "old"
    """The task whose images the CKNNA plots use."""
    bf16: bool = True
    """Train with bf16 matmuls if the hardware supports them. Evaluation is always in fp32."""
    device: str | None = None
    """The default is a GPU if there is one."""
    workers: PositiveInt | None = None
    """Worker processes. The default is one per core, or one on a GPU."""
    wandb_project: str | None = None
    """Also log each run to this Weights & Biases project."""


@dataclass(frozen=True, kw_only=True)
class OlmpicsSettings(CurveSettings):
    QUICK: ClassVar[dict[str, Any]] = {
        "models": ("FacebookAI/roberta-base",),
        "sizes": (62, 125, 250, 500),
        "seeds": (0, 1, 2),
    }

    models: Annotated[tuple[str, ...], MinLen(1)] = (
        "google-bert/bert-base-uncased",
        "google-bert/bert-large-uncased",
        "google-bert/bert-large-uncased-whole-word-masking",
        "FacebookAI/roberta-base",
        "FacebookAI/roberta-large",
    )
    """The models to probe. One that fails to load is reported and skipped."""
    tasks: Annotated[tuple[OlmpicsTask | Literal["all"], ...], MinLen(1)] = ("age",)
    """Which of the eight tasks to run."""
    data: str | None = None
    """A directory of the tasks' files. The default is LEARNSCOPE_DATA/olmpics, then the Hub.
    Age comparison is generated if neither has it."""
    device: str | None = None
    """The default is a GPU if there is one."""


@dataclass(frozen=True, kw_only=True)
class CalculatorSettings(Settings):
    QUICK: ClassVar[dict[str, Any]] = {"budget": 0.6, "ablations": (), "seeds": (), "questions": 30}

    formats: tuple[Format, ...] = get_args(Format)
    """The solution formats to compare."""
    ablations: tuple[Ablation, ...] = get_args(Ablation)
    """Components to ablate from the `pointer-tree` model, one at a time."""
    budget: PositiveFloat = 2.0
    """Millions of training characters for each format and ablation, with one seed."""
    questions: PositiveInt = 100
    """Test questions for each number of draws from 2 to 10."""
    seeds: tuple[NonNegativeInt, ...] = (0, 1, 2)
    """Seeds for the full-budget runs of the `pointer-tree` model."""
    full_budget: PositiveFloat = 10.0
    """Millions of training characters for a full run."""
    full_questions: PositiveInt = 200
    """Test questions for each number of draws, for a full run."""
    workers: PositiveInt | None = None
    """Worker processes. The default is one per core."""
