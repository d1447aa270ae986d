"""For each seed: data, fine-tuning, index, query gradients, scores. Then the report."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from learnscope.data.digests import compute_record_digest
from learnscope.data.readers import read_records
from learnscope.errors import LearnscopeError
from learnscope.index.retrieval import RETRIEVAL_DEPTH, compute_retrieval_metrics
from learnscope.index.search import Index, build_index, open_index
from learnscope.index.sketching import Queries
from learnscope.models.load import load_model
from learnscope.progress import show_progress
from learnscope.report.sections import Section
from learnscope.settings.studies import StyleSettings, StyleStage
from learnscope.storage.atomic import read_json, remove_path, write_json, write_json_lines
from learnscope.storage.run_directory import RunDirectory
from learnscope.storage.stages import compute_files_digest, run_stage
from learnscope.studies.runner import StudyReport
from learnscope.studies.style import data
from learnscope.studies.style.report import METRICS, build_report
from learnscope.studies.style.reword import reword_with_grammar, reword_with_model
from learnscope.studies.style.strategies import RECOMMENDED, Strategy, generate_strategies
from learnscope.train.finetune import finetune

_DATA_OPTIONS = ("people", "minority_share", "test_queries", "dev_queries", "pairs", "reword_with")


def execute_study(settings: StyleSettings, directory: RunDirectory) -> StudyReport:
    if max(settings.components) >= settings.projection_dim**2:
        raise LearnscopeError(
            f"k = {max(settings.components)} would remove all {settings.projection_dim**2} "
            "dimensions of a layer. Choose smaller --components."
        )
    runs = [_SeedRun(settings, seed, directory.path / f"seed-{seed}") for seed in settings.seeds]
    seed_metrics = [seed_run.run_stages() for seed_run in runs]
    inputs = {seed_run.directory.name: seed_run.inputs for seed_run in runs}
    results, sections = build_report(settings, runs[0].list_strategies(), seed_metrics)
    return StudyReport("Content or style?", results, [*sections, *runs[0].build_examples()], inputs)


class _SeedRun:
    def __init__(self, settings: StyleSettings, seed: int, directory: Path) -> None:
        self.settings, self.seed, self.directory = settings, seed, directory
        self.inputs: dict[str, Any] = {}
        """Digests that are added as the stages run, so each stage depends on the earlier ones."""

    def run_stages(self) -> dict[str, dict[str, float]]:
        """Return the metrics of each strategy."""
        settings, model_name, dim = self.settings, self.settings.model, self.settings.projection_dim
        published = data.read_published_splits(settings.data) if settings.data else None
        key = [
            [getattr(settings, name) for name in _DATA_OPTIONS],
            compute_record_digest(published),
        ]
        data_directory = self._run_stage("data", key, partial(self._write_splits, published))
        train_path = self._get_split_path("train")
        self.inputs["train"] = compute_files_digest(data_directory, "train.jsonl")
        self.inputs["base"] = load_model(model_name).compute_fingerprint()
        if settings.epochs:
            options = {name: getattr(settings, name) for name in ("epochs", "lr", "lora_rank")}
            constants: dict = {"seed": self.seed, "batch_size": 32, "checkpoint_every": 320}
            constants["loss_mask"] = "text"
            train = partial(finetune, model_name, train_path, **options, **constants)
            tuned_directory = self._run_stage("model", list(options.values()), train)
            self.inputs["tuned"] = compute_files_digest(tuned_directory, "*.safetensors")
            model_name = str(tuned_directory)
        model = load_model(model_name)
        # The study scores each answer's text, as written, and no end-of-turn token.
        build = partial(build_index, model, train_path, loss_mask="text", learn_to_stop=False)
        self.index = open_index(
            self._run_stage(
                "index", dim, lambda out: build(out, projection_dim=dim, seed=self.seed).content
            ),
            model,
        )
        self.inputs["splits"] = compute_files_digest(data_directory, "*.jsonl")
        self._run_stage("queries", dim, self._sketch_queries)
        strategies = [asdict(strategy) for strategy in self.list_strategies()]
        scores_directory = self._run_stage("scores", [dim, strategies], self._score_strategies)
        return read_json(scores_directory / "metrics.json")

    def list_strategies(self) -> list[Strategy]:
        strategies = generate_strategies(self.settings.components, self._get_split_path("pairs"))
        return [s for s in strategies if all(self._get_split_path(x).exists() for x in s.splits)]

    def build_examples(self) -> Iterator[Section]:
        """Yield the top matches of two queries, under plain cosine and the recommended method."""
        strategies = [s for s in self.list_strategies() if s.name in ("no_precond", RECOMMENDED)]
        for query in self._read_split(f"statement_{data.MINORITY}")[:2]:
            for strategy in strategies:
                (result,) = self.index.search(
                    query, top=2, explain=True, **strategy.options
                ).queries
                yield Section(f"Example under {strategy.name}", result.text, matches=result.matches)

    def _run_stage(self, name: StyleStage, key: Any, compute: Callable[[Path], Any]) -> Path:
        stages, first_stage = get_args(StyleStage), self.settings.from_stage
        is_forced = first_stage is not None and stages.index(name) >= stages.index(first_stage)
        return run_stage(self.directory / name, [self.seed, key, self.inputs], compute, is_forced)

    def _get_split_path(self, split: str) -> Path:
        return self.directory / "data" / f"{split}.jsonl"

    def _get_sketch_path(self, uses_content: bool, split: str) -> Path:
        return self.directory / "queries" / f"{split}{'.content' * uses_content}.safetensors"

    def _get_index(self, uses_content: bool) -> Index:
        return self.index.content if uses_content else self.index

    def _read_split(self, split: str) -> list[dict[str, Any]]:
        return list(read_records(self._get_split_path(split), ()))

    def _write_splits(self, published: data.Splits | None, directory: Path) -> None:
        model_name = self.settings.reword_with
        reword = partial(reword_with_model, model_name) if model_name else reword_with_grammar
        build_splits = partial(data.adapt_splits, published) if published else data.generate_splits
        splits = build_splits(self.settings, self.seed, reword)
        for split in ("train", "pairs", f"statement_{data.MINORITY}", "dev_statement"):
            if not splits.get(split):
                raise LearnscopeError(f"The `{split}` split has no rows. Use more data.")
        for split, rows in splits.items():
            if rows:
                write_json_lines(directory / f"{split}.jsonl", rows)

    def _sketch_queries(self, directory: Path) -> None:
        required = {(s.uses_content, split) for s in self.list_strategies() for split in s.splits}
        for uses_content, split in sorted(required):
            queries = self._get_index(uses_content).sketch(self._get_split_path(split))
            save_file({"sketches": queries.sketches}, self._get_sketch_path(uses_content, split))

    def _score_strategies(self, directory: Path) -> None:
        if self.settings.from_stage:  # the preconditioners belong to this stage
            for index in (self.index, self.index.content):
                remove_path(index.path / "fits")

        @cache
        def load_queries(uses_content: bool, splits: tuple[str, ...]) -> Queries:
            paths = [self._get_sketch_path(uses_content, split) for split in splits]
            sketches = torch.cat([load_file(path)["sketches"] for path in paths])
            rows = [row for split in splits for row in self._read_split(split)]
            return (
                self._get_index(uses_content).attach_sketches(rows, sketches).sum_by_column("key")
            )

        rows, metrics = dict(enumerate(self._read_split("train"))), {}
        for strategy in show_progress(self.list_strategies(), "Strategies"):
            queries = load_queries(strategy.uses_content, strategy.splits)
            scores = self.index.scores(queries, **strategy.options)
            np.save(directory / f"{strategy.name}.npy", scores)
            # Leakage is a top match in the minority style, whatever the style of the query.
            records = [example.record | {"style": data.MINORITY} for example in queries.examples]
            ranking = np.argsort(-scores, axis=1, kind="stable")[:, :RETRIEVAL_DEPTH]
            estimates = compute_retrieval_metrics(records, rows, ranking, "key", "style")
            metrics[strategy.name] = {key: estimates[name].value for key, name in METRICS.items()}
        write_json(directory / "metrics.json", metrics)
