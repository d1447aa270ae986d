"""The audit's slow stages. Each result is cached in a subdirectory until its inputs change."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from learnscope.audit.checks import compute_probe_change
from learnscope.audit.inputs import MAX_DRIFT_ROWS, AuditInputs
from learnscope.audit.regressions import RegressionSummary, attribute_regressions, find_regressions
from learnscope.audit.results import AttributionResult, ProbeChange
from learnscope.data.readers import DataSource
from learnscope.drift.measure import Baseline, compare_checkpoints
from learnscope.models.load import ModelSource, get_model_name, load_model
from learnscope.settings.drift import DriftSettings
from learnscope.storage.stages import run_json_stage

_STAGE_VERSION = 2  # increment when a stage computes or serializes its result differently
_DRIFT_OVERRIDES = {"fisher": False, "weights": False, "data_rows": MAX_DRIFT_ROWS}
_DriftResult = tuple[dict[str, Any], RegressionSummary]


@dataclass(frozen=True)
class Stages:
    inputs: AuditInputs
    directory: Path
    key: Any
    """The cache key that all stages depend on."""

    def run_drift(
        self, checkpoints: Sequence[ModelSource], load_options: dict[str, Any]
    ) -> _DriftResult:
        """Measure the drift of the intermediate `checkpoints` and of the tuned model."""
        inputs, base = self.inputs, self.inputs.base

        def compare_models(directory: Path) -> _DriftResult:
            settings = DriftSettings.from_config(asdict(inputs.settings) | _DRIFT_OVERRIDES)
            models, reference = [*checkpoints, inputs.tuned], inputs.encoder.reference.source
            names = [get_model_name(model, index) for index, model in enumerate(models)]
            baseline = Baseline(
                base, inputs.records, inputs.keep_records, settings, len(models) > 1, reference
            )
            drift = compare_checkpoints(
                base, baseline, models, names, directory / "run", **load_options
            )
            return drift.summary(), find_regressions(inputs, drift.splits["keep"])

        key = [load_model(c, base=base, **load_options).compute_fingerprint() for c in checkpoints]
        return self._run_stage("drift", key, compare_models, _DriftResult)

    def run_attribution(self, summary: RegressionSummary) -> AttributionResult:
        compute = partial(attribute_regressions, self.inputs, summary)
        return self._run_stage("blame", self.inputs.settings.top, compute, AttributionResult)

    def run_probe(self, items: DataSource, digest: int) -> ProbeChange:
        compute = partial(compute_probe_change, self.inputs, items)
        return self._run_stage("probe", digest, lambda path: compute(path / "run"), ProbeChange)

    def _run_stage[T](self, name: str, key: Any, compute: Callable[[Path], T], schema: Any) -> T:
        result = run_json_stage(self.directory / name, [_STAGE_VERSION, self.key, key], compute)
        return TypeAdapter(schema).validate_python(result)
