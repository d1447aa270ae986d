"""See what training did to a model. Each name is imported on first use."""

__lazy_modules__ = [
    "learnscope.audit.run",
    "learnscope.distributed",
    "learnscope.drift.callback",
    "learnscope.drift.measure",
    "learnscope.index.callback",
    "learnscope.index.search",
    "learnscope.influence.score",
    "learnscope.influence.select",
    "learnscope.influence.validate",
    "learnscope.models.load",
    "learnscope.models.task",
    "learnscope.probe.run",
    "learnscope.studies.runner",
    "learnscope.tooluse.decode",
    "learnscope.tooluse.tools",
    "learnscope.train.finetune",
]

from learnscope.audit.run import run_audit as run_audit
from learnscope.distributed import across_ranks as across_ranks
from learnscope.drift.callback import DriftCallback as DriftCallback
from learnscope.drift.measure import measure_drift as measure_drift
from learnscope.errors import LearnscopeError as LearnscopeError
from learnscope.index.callback import IndexCallback as IndexCallback
from learnscope.index.search import Index as Index
from learnscope.index.search import build_index as build_index
from learnscope.index.search import open_index as open_index
from learnscope.influence.score import score_rows as score_rows
from learnscope.influence.select import select_rows as select_rows
from learnscope.influence.validate import validate_scores as validate_scores
from learnscope.models.load import load_model as load_model
from learnscope.models.task import Task as Task
from learnscope.probe.run import run_probe as run_probe
from learnscope.studies.runner import run_study as run_study
from learnscope.tooluse.decode import generate_with_tools as generate_with_tools
from learnscope.tooluse.tools import Tool as Tool
from learnscope.train.finetune import finetune as finetune
from learnscope.train.finetune import replay as replay
