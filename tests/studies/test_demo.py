import json

from learnscope import run_audit
from learnscope.studies import demo


def test_demo_finds_planted_rows(tmp_path, cli, monkeypatch):
    def run_without_retrains(*arguments, verify, **options):  # tests/audit covers them
        assert verify
        return run_audit(*arguments, **options)

    monkeypatch.setattr(demo, "run_audit", run_without_retrains)
    audit = cli("demo", "--out", tmp_path, "--json")
    planted_indices = json.loads((tmp_path / "planted.json").read_text())
    assert sum(suspect["row"] in planted_indices for suspect in audit["suspects"][:20]) >= 15
    assert 'href="audit/train-without-suspects.jsonl"' in (tmp_path / "report.html").read_text()
