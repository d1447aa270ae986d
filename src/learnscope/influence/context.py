"""The inputs of one scoring run, split into memory-sized query groups and resumable row chunks."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from learnscope import distributed
from learnscope.data.examples import Example, count_tokens
from learnscope.errors import LearnscopeError
from learnscope.gradients.ekfac import EkfacFactors, fit_ekfac
from learnscope.gradients.exact import ExactGradients, LayerMatrices
from learnscope.gradients.layers.autograd import AutogradAdapter
from learnscope.gradients.selection import find_layers
from learnscope.gradients.verification import verify_layers
from learnscope.models.load import ModelSource, get_model_name, load_model
from learnscope.models.save import restore_weights
from learnscope.objectives.encoding import RowEncoder
from learnscope.progress import log
from learnscope.settings.base import ReadSettings
from learnscope.settings.score import ScoreSettings
from learnscope.storage.cache import ArtifactCache
from learnscope.storage.keys import build_settings_key
from learnscope.storage.migrations import resolve_keyed_name
from learnscope.storage.tensors import Tensors

_CPU_GIGABYTES = 4
_MIN_WORK_FOR_LOW_PRECISION = 5e10  # weights times tokens; less takes seconds in fp32
_LEGACY_TOLERANCE = 0.05  # above the rounding error of 16-bit products
_DEFAULT_DAMPING, _MAX_DAMPING = 0.1, 20.0


@dataclass(frozen=True)
class ScoringContext:
    encoder: RowEncoder
    rows: Sequence[Example]
    """`rows` and `queries` contain only usable examples."""
    queries: Sequence[Example]
    settings: ScoreSettings
    cache: ArtifactCache
    factor_cache: ArtifactCache
    fingerprint: str
    rows_digest: str
    records: Sequence[Any] = ()
    checkpoints: Sequence[ModelSource] = ()
    training_run: Path | None = None
    base: ModelSource | None = None

    @property
    def memory_budget_bytes(self) -> int:
        """The memory limit for the queries' gradients."""
        if self.settings.memory is None and (device := self.encoder.model.device).type == "cuda":
            return torch.cuda.get_device_properties(device).total_memory // 3
        return int((self.settings.memory or _CPU_GIGABYTES) * 1e9)

    @property
    def damping(self) -> float:
        if self.settings.damping or self.settings.method != "ekfac-cg":
            return self.settings.damping or _DEFAULT_DAMPING
        # With more weights than predictions most exact eigenvalues are zero, and training does not
        # converge along the smallest. This is the nonzero ones' mean, relative to the overall mean.
        ratio = self.gradients.weight_count / sum(row.target_count for row in self.rows)
        return min(max(1.0, ratio), _MAX_DAMPING)

    def with_checkpoint(self, source: ModelSource) -> "ScoringContext":
        """Return the same rows and queries under another checkpoint of the model."""
        model = self.encoder.model
        if model.task and isinstance(source, str | Path):
            checkpoint = model.with_module(copy.deepcopy(model.module))
            restore_weights(checkpoint, Path(source).expanduser())
        else:
            options = {"tokenizer": model.tokenizer, "task": model.task, "base": model}
            checkpoint = load_model(source, device=self.settings.device, **options)
        shapes = ([p.shape for p in wrapper.module.parameters()] for wrapper in (checkpoint, model))
        if next(shapes) != next(shapes):
            name = get_model_name(source, 0)
            raise LearnscopeError(f"The checkpoint {name} has different layers from --model.")
        encoder = self.encoder.with_model(checkpoint)
        return replace(self, encoder=encoder, fingerprint=encoder.compute_fingerprint())

    @cached_property
    def gradients(self) -> ExactGradients:
        model, settings = self.encoder.model, self.settings
        layers = find_layers(model, settings.modules, settings.exclude_modules)
        capture = verify_layers(model, layers, self.rows, settings.batch_tokens)
        is_small = model.count_parameters() * count_tokens(self.rows) < _MIN_WORK_FOR_LOW_PRECISION
        # Conjugate gradients assume one fixed matrix, which rounding to 16 bits would not give.
        if settings.method == "ekfac-cg" or (settings.precision == "auto" and is_small):
            return ExactGradients(capture)
        return ExactGradients.with_checked_precision(capture, settings.precision, self.rows)

    @cached_property
    def ekfac_factors(self) -> EkfacFactors:
        settings, gradients, cache = self.settings, self.gradients, self.factor_cache
        if settings.factors:
            cache = ArtifactCache(Path(settings.factors).expanduser() / "fits")
        layers = [
            x.name + "/autograd" * isinstance(x, AutogradAdapter) for x in gradients.capture.layers
        ]
        key = [[self.fingerprint, self.rows_digest], layers, str(gradients.dtype)]
        key += [build_settings_key(ReadSettings, settings), settings.fit_tokens, settings.seed]  # type: ignore[list-item]

        def fit() -> Tensors:
            if settings.factors:
                raise LearnscopeError(
                    f"{settings.factors} has no EK-FAC factors for this model, these rows and "
                    "these settings (layers, precision, seed and --fit-tokens). --factors takes "
                    "the --out of such a run."
                )
            log.info("Fitting EK-FAC.")
            return fit_ekfac(gradients, self.rows, settings.fit_tokens, settings.seed).to_tensors()

        name = resolve_keyed_name(cache.directory, "ekfac-{}", key)
        return EkfacFactors.from_tensors(cache.get_or_compute(name, fit), gradients)

    def precondition_queries(self, queries: Sequence[Example]) -> LayerMatrices:
        return self.ekfac_factors.precondition_queries(self.gradients, queries, self.damping)

    def split_queries(
        self, query_bytes: int, max_size: int = 1 << 30
    ) -> dict[str, Sequence[Example]]:
        """Return the queries in named groups of even size that fit in the memory budget."""
        max_size = max(1, min(max_size, self.memory_budget_bytes // query_bytes))
        size = -(-len(self.queries) // -(-len(self.queries) // max_size))
        starts = range(0, len(self.queries), size)
        return {f"queries-{start}+{size}": self.queries[start : start + size] for start in starts}

    def split_rows(self, name: str) -> dict[str, list[Example]]:
        chunks = self.gradients.capture.batcher.split_chunks(self.rows)
        prefix = f"{self.fingerprint[:12]}{self.fingerprint[-8:]}-{name}"
        return {f"{prefix}-rows-{chunk[0].row}-{chunk[-1].row}": chunk for chunk in chunks}

    def compute_products(
        self,
        compute_directions: Callable[[Sequence[Example]], LayerMatrices],
        copies_per_query: int = 1,
        name: str = "dot",
    ) -> Tensor:
        """Return `[queries, rows]` products of each query's direction with each row's gradient."""
        query_bytes = copies_per_query * self.gradients.weight_count * self.gradients.dtype.itemsize
        blocks = []
        for group_name, queries in self.split_queries(query_bytes).items():
            chunks = self.split_rows(f"{name}-{group_name}")
            if missing := self.cache.find_missing(chunks):
                self._score_chunks(missing, compute_directions(queries))
            blocks.append(torch.cat([self.cache[chunk]["scores"] for chunk in chunks], dim=1))
        return torch.cat(blocks)

    def _score_chunks(self, chunks: dict[str, list[Example]], directions: LayerMatrices) -> None:
        def score_chunk(name: str) -> Tensors:
            return {"scores": self.gradients.compute_dot_products(chunks[name], directions)}

        # Version 0.1 omitted the configuration digest from these names, so one chunk is recomputed.
        legacy_names = {name: name[:12] + name[20:] for name in chunks}

        def get_legacy_chunk(name: str) -> Tensors | None:
            return self.cache.get(legacy_names[name])

        def verify_legacy_chunk() -> None:
            if name := next(filter(get_legacy_chunk, chunks), None):
                scores = score_chunk(name)["scores"]
                error = (scores - self.cache[legacy_names[name]]["scores"]).norm()
                if error > _LEGACY_TOLERANCE * scores.norm():
                    raise LearnscopeError(
                        f"The scores in {self.cache.directory} are not this model's: its config, "
                        "adapter config or tokenizer has changed. Choose another --out."
                    )

        distributed.run_on_rank_zero(verify_legacy_chunk)()
        names = {name: name for name in chunks}
        self.cache.compute_units(names, lambda n: get_legacy_chunk(n) or score_chunk(n), "Scoring")
