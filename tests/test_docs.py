"""Runs the commands and Python snippets of the README and the manual, on a tiny model."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

import tiny
from learnscope.objectives.base import OBJECTIVES

ROOT = Path(__file__).parents[1]
# Later pages use the outputs of these.
FIRST_PAGES = [ROOT / "README.md", ROOT / "docs/finetune.md", ROOT / "docs/trace.md"]
PAGES = [*FIRST_PAGES, *sorted(set(ROOT.glob("docs/*.md")) - set(FIRST_PAGES))]
SLOW_COMMANDS = ("learnscope study", "learnscope calculator train")  # tested separately


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    directory = tmp_path_factory.mktemp("docs")
    shutil.copytree(ROOT / "examples", directory / "examples")
    tiny.save_model(directory / "EleutherAI/pythia-14m", "gpt_neox")  # shadows the Hub name
    return directory


def test_documented_examples_run(workspace, monkeypatch, cli):
    monkeypatch.chdir(workspace)
    monkeypatch.setitem(OBJECTIVES, "squared", OBJECTIVES["sft"])  # unregisters it afterwards
    example_count = 0
    for page in PAGES:
        for language, code in re.findall(
            r"```(sh|python)\n(.*?)```", (ROOT / page).read_text(), re.S
        ):
            if language == "python":
                exec(compile(code, str(page), "exec"), {})
                example_count += 1
                continue
            for line in code.replace("\\\n", " ").splitlines():
                if line.startswith("learnscope") and not line.startswith(SLOW_COMMANDS):
                    arguments = shlex.split(line, comments=True)[1:]
                    cli(*(value for argument in arguments for value in expand_glob(argument)))
                    example_count += 1
    assert example_count > 20


def expand_glob(argument):
    return sorted(Path().glob(argument)) if argument.endswith("/*") else [argument]


def test_relative_links_resolve():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), ROOT / "benchmarks/README.md"]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
