"""Train a small model on synthetic facts, contradict ten in a fine-tune, and audit the result."""

from functools import partial
from pathlib import Path

from learnscope.audit.results import Audit
from learnscope.audit.run import run_audit
from learnscope.data.digests import compute_rows_digest
from learnscope.progress import log
from learnscope.storage.run_directory import open_run
from learnscope.studies.contradictions import generate_contradictions
from learnscope.train.finetune import finetune

_MODEL, _SEED = "EleutherAI/pythia-14m", 0


def run_demo(out: Path) -> Audit:
    data = generate_contradictions(_SEED)
    train = partial(finetune, checkpoint_every=10**6)  # saves only the final checkpoint
    with open_run(out, "demo") as run:
        run.write_record({"model": _MODEL, "seed": _SEED}, {"data": compute_rows_digest(data.rows)})
        for name, records in (
            ("lessons", data.base_rows),
            ("train", data.rows),
            ("keep", data.keep),
        ):
            run.write_json_lines(f"{name}.jsonl", records)
        run.write_json("planted.json", data.planted)
        log.info("Training %s on %d facts about fictional people.", _MODEL, len(data.keep))
        base = train(_MODEL, run.path / "lessons.jsonl", run.path / "base", epochs=10, lr=5e-4)
        log.info("Fine-tuning it on %d rows. %d are wrong.", len(data.rows), len(data.planted))
        rows, keep = run.path / "train.jsonl", run.path / "keep.jsonl"
        tuned = train(base.path, rows, run.path / "tuned", epochs=4, lr=2e-4)
        audit = run_audit(base.path, tuned.path, rows, keep, out=run.path / "audit", verify=True)
        planted_count = sum(suspect.row in data.planted for suspect in audit.suspects)
        log.info("%d of the %d suspects are planted rows.", planted_count, len(audit.suspects))
        report = (run.path / "audit/report.html").read_text(encoding="utf-8")
        run.write_results(audit, report.replace('<a href="', '<a href="audit/'))
    return audit
