"""Linear transforms of sketches: layer selection, preconditioning and direction removal."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from learnscope.errors import LearnscopeError
from learnscope.gradients.content import l2_normalize
from learnscope.gradients.selection import matches_any
from learnscope.index import directions
from learnscope.index.covariance import SketchCovariance, WeightedSample, fit_sketch_covariance
from learnscope.index.reader import IndexReader
from learnscope.index.sketching import Queries, get_label
from learnscope.settings.index import SearchSettings

Transform = Callable[[Tensor], Tensor]
"""A symmetric linear map of `[n, layers, p * p]` sketches."""

_MAX_FULL_COVARIANCE_DIM = 16


@dataclass(frozen=True)
class SketchTransformPipeline:
    reader: IndexReader
    query_transforms: list[Transform]
    row_transforms: list[Transform]
    cache_key: Any
    """Everything that `row_transforms` depend on."""

    def transform_queries(self, sketches: Tensor) -> Tensor:
        return _apply_transforms(self.query_transforms, sketches)

    def transform_rows(self, sketches: Tensor) -> Tensor:
        return _apply_transforms(self.row_transforms, sketches)

    def compute_directions(self, sketches: Tensor, cosine: bool) -> Tensor:
        """Return vectors whose dot product with a stored sketch is the score, up to its norm.

        Applying the transposed row transform to the query leaves one dot product per row.
        """
        sketches = self.transform_queries(sketches)
        if cosine:
            sketches = l2_normalize(sketches.flatten(1)).view_as(sketches)
        return _apply_transforms(self.row_transforms[::-1], sketches)

    def compute_row_norms(self) -> Tensor:
        def compute_norms() -> dict[str, Tensor]:
            norms = torch.empty(self.reader.row_count)  # small results would pin the blocks' memory
            for start, block in self.reader.iter_blocks():
                rows = self.transform_rows(block).flatten(1)
                norms[start : start + len(rows)] = (rows * l2_normalize(rows)).sum(1)
            return {"lengths": norms}

        return self.reader.get_or_fit("lengths", self.cache_key, compute_norms)["lengths"]


@dataclass(frozen=True)
class FittingSet:
    """Rows to fit a transform on, which are sketched only on a cache miss."""

    digest: str
    compute_sketches: Callable[[], Queries]

    @staticmethod
    def from_queries(queries: Queries) -> "FittingSet":
        digest = xxhash.xxh3_64_hexdigest(queries.sketches.contiguous().numpy().data)
        return FittingSet(digest, lambda: queries)


def build_pipeline(
    reader: IndexReader,
    settings: SearchSettings,
    queries: FittingSet | None,
    pairs: FittingSet | None,
) -> SketchTransformPipeline:
    nuisance, nuisance_key = [], []
    if settings.remove_groups:
        nuisance.append(_fit_group_directions(reader, settings.remove_groups))
        nuisance_key.append(["groups", settings.remove_groups])
    if pairs:
        nuisance.append(_fit_pair_directions(reader, pairs)[: settings.pair_components])
        nuisance_key.append(["pairs", pairs.digest, str(settings.pair_components)])
    if (direction_count := sum(map(len, nuisance))) >= reader.dim**2:
        raise LearnscopeError(
            f"Removing {direction_count} directions from layers of {reader.dim**2} dimensions "
            "would zero every sketch. Remove fewer, or index with a larger --projection-dim."
        )
    masks = [_build_layer_mask(reader, settings.modules)] if settings.modules else []
    covariance, covariance_key = _fit_covariance(reader, settings, queries)
    if settings.sides == "query":
        steps = [directions.build_complement_projection(torch.cat(nuisance))] if nuisance else []
        steps += [covariance.build_power(-1, settings.damping)] if covariance else []
        return SketchTransformPipeline(reader, masks + steps, masks, [settings.modules])
    steps = [covariance.build_power(-0.5, settings.damping)] if covariance else []
    if nuisance:
        whitened = _apply_transforms(steps, torch.cat(nuisance))
        steps.append(directions.build_complement_projection(whitened))
    cache_key = [settings.modules, nuisance_key, covariance_key, settings.damping]
    return SketchTransformPipeline(reader, masks + steps, masks + steps, cache_key)


def get_group_indices(reader: IndexReader, column: str) -> np.ndarray:
    """Return each row's zero-based group index, or -1 for a skipped row."""

    def assign_groups() -> dict[str, Tensor]:
        indices: dict[str | None, int] = {}
        groups = np.full(reader.row_count, -1, dtype=np.int32)
        for row, record in enumerate(reader.iter_records()):
            if reader.is_usable[row]:
                groups[row] = indices.setdefault(get_label(record, column), len(indices))
        if len(indices) < 2:
            record = reader.read_first_usable_record()
            columns = ", ".join(record) if isinstance(record, dict) else "none"
            cause = f"no such column (they have: {columns})" if None in indices else "one value"
            raise LearnscopeError(f"`{column}` must have 2 or more values. The rows have {cause}.")
        return {"groups": torch.from_numpy(groups)}

    return reader.get_or_fit("groups", column, assign_groups)["groups"].numpy()


def _apply_transforms(transforms: list[Transform], sketches: Tensor) -> Tensor:
    return reduce(lambda values, transform: transform(values), transforms, sketches)


def _build_layer_mask(reader: IndexReader, patterns: tuple[str, ...]) -> Transform:
    names = reader.manifest.layers
    for pattern in patterns:
        if not any(matches_any(name, [pattern]) for name in names):
            raise LearnscopeError(
                f"No indexed module matches {pattern!r}. Names include {', '.join(names[:4])}."
            )
    mask = torch.tensor([matches_any(name, patterns) for name in names])[:, None]
    return lambda sketches: sketches * mask


def _fit_covariance(
    reader: IndexReader, settings: SearchSettings, query_set: FittingSet | None
) -> tuple[SketchCovariance | None, Any]:
    """Return the covariance to precondition with, and its cache key."""
    if settings.precondition == "none":
        return None, None
    weight = {"rows": 0.0, "queries": 1.0, "mix": settings.query_share}[settings.precondition]
    factored = settings.moments == "factored" or (
        settings.moments == "auto" and reader.dim > _MAX_FULL_COVARIANCE_DIM
    )
    if weight and query_set is None:
        raise LearnscopeError("This preconditioner requires --precondition-queries FILE.")

    def iter_row_blocks() -> Iterator[Tensor]:
        return (block for _, block in reader.iter_blocks())

    def fit() -> dict[str, Tensor]:
        row_sample = iter_row_blocks, (1 - weight) / reader.is_usable.sum()
        samples: list[WeightedSample] = [row_sample] if weight < 1 else []
        if weight and query_set:
            queries = query_set.compute_sketches()
            query_count = len(queries.usable_indices)
            samples.append((lambda: queries.sketches.split(256), weight / query_count))
        covariance = fit_sketch_covariance(samples, factored)
        return {"bases": covariance.bases, "variances": covariance.variances}

    cache_key = [factored, weight, query_set.digest if weight and query_set else None]
    tensors = reader.get_or_fit("moments", cache_key, fit)
    return SketchCovariance(tensors["bases"], tensors["variances"]), cache_key


def _fit_group_directions(reader: IndexReader, column: str) -> Tensor:
    def fit() -> dict[str, Tensor]:
        groups = get_group_indices(reader, column)
        if groups.max() >= reader.dim**2:
            raise LearnscopeError(f"`{column}` has {groups.max() + 1} values: too many to remove.")
        return {"directions": directions.compute_mean_differences(reader, torch.from_numpy(groups))}

    return reader.get_or_fit("group-directions", column, fit)["directions"]


def _fit_pair_directions(reader: IndexReader, pairs: FittingSet) -> Tensor:
    def fit() -> dict[str, Tensor]:
        rows = pairs.compute_sketches()
        groups = rows.group_by_column("pair", "the pairs")
        differences = torch.cat([rows.sketches[g[1:]] - rows.sketches[g[0]] for g in groups])
        if not len(differences):
            raise LearnscopeError("No two rows of --remove-pairs have the same value of `pair`.")
        return {"directions": directions.compute_principal_directions(differences)}

    return reader.get_or_fit("pair-directions", pairs.digest, fit)["directions"]
