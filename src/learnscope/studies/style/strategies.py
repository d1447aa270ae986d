"""Every strategy, as the query splits to sum and the options of `Index.search`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from learnscope.studies.style.data import MAJORITY, MINORITY, UNSEEN

Family = Literal["original", "control", "baseline", "ours", "dev"]
RECOMMENDED = "ignore_style"
PREFIXES = {"statement": "", "answer": "semantic_", "choice": "choice_"}


@dataclass(frozen=True)
class Strategy:
    """The field names are part of the cache key of the `scores` stage."""

    name: str
    family: Family
    form: str
    splits: tuple[str, ...]
    """The query splits whose gradients are summed for each fact."""
    options: dict[str, Any]

    @property
    def uses_content(self) -> bool:
        return "ignore_style" in self.options or "gradient" in self.options


def generate_strategies(components: Sequence[int], pairs_path: Path) -> Iterator[Strategy]:
    plain = {"precondition": "none"}
    query_side = {"sides": "query", "moments": "full"}  # cos(query (H + damping)^-1, row)
    pca = {
        f"pca_k{k}{suffix}": query_side | extra | {"remove_pairs": pairs_path, "pair_components": k}
        for k in components
        for suffix, extra in (("", plain), ("_index", {}))
    }
    methods: dict[Family, dict[str, dict[str, Any]]] = {
        "original": {
            "no_precond": plain,
            "index": query_side,
            "eval_second_moment": query_side | {"precondition": "queries"},
            "train_eval_mixed": query_side | {"precondition": "mix"},
            "r_between": query_side | plain | {"remove_groups": "style"},
            **pca,
        },
        "baseline": {"bm25": {"score": "bm25"}},
        "ours": {
            "both_sides": {},
            "both_sides_balanced": {"balance_groups": "style"},
            "content": {"gradient": "content"},
            RECOMMENDED: {"ignore_style": "style"},
        },
    }
    controls = {
        "majority_no_precond": (MAJORITY,),
        "original_style_no_precond": ("plain",),
        "summed_majority_minority": (MAJORITY, MINORITY),
        "summed_unseen_styles": UNSEEN,
    }
    for form, prefix in PREFIXES.items():
        query_split = f"{form}_{MINORITY if form == 'statement' else 'plain'}"
        for family, options_by_name in methods.items():
            for name, options in options_by_name.items():
                yield Strategy(prefix + name, family, form, (query_split,), options)
        for name, styles in controls.items() if form != "choice" else ():
            splits = tuple(f"{form}_{style}" for style in styles)
            yield Strategy(prefix + name, "control", form, splits, plain)
        for name, options in pca.items():
            yield Strategy(f"dev_{prefix}{name}", "dev", form, (f"dev_{form}",), options)
    # A method that only lowers the scores of the minority style fails this control.
    for name, options in (("no_precond", plain), (RECOMMENDED, methods["ours"][RECOMMENDED])):
        splits = ("minority_facts",)
        yield Strategy(f"minority_facts_{name}", "control", "minority", splits, options)
