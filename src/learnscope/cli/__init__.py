"""The command-line entry point. Torch is not imported until a command runs."""

__lazy_modules__ = ["tqdm"]

import io
import logging
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import make_dataclass, replace
from typing import Any

import tyro
from tqdm import tqdm

from learnscope import distributed
from learnscope.cli.audit import Audit
from learnscope.cli.calculator import CALCULATOR
from learnscope.cli.demo import Demo
from learnscope.cli.drift import Drift
from learnscope.cli.finetune import Finetune
from learnscope.cli.index import Index, Search
from learnscope.cli.output import format_terminal_text
from learnscope.cli.probe import Probe
from learnscope.cli.score import Score, Select, Validate
from learnscope.cli.study import STUDIES
from learnscope.errors import LearnscopeError

COMMANDS: dict[str, Any] = {
    command.__name__.lower(): command
    for command in (Demo, Audit, Index, Search, Score, Select, Validate, Finetune, Drift, Probe)
}
GROUPS: dict[str, tuple[str, dict[str, Any]]] = {
    "calculator": ("A small transformer that solves probability questions.", CALCULATOR),
    "study": ("Reproduce a published study.", STUDIES),
}


def _parse_command(args: list[str]) -> Any:
    program, description, commands = "learnscope", "See what training did to a model.", {**COMMANDS}
    for name, (summary, _) in GROUPS.items():  # placeholders, which list the groups in --help
        commands[name] = make_dataclass(name, (), namespace={"__doc__": summary})
    if args and args[0] in GROUPS:
        program, (description, commands), args = f"{program} {args[0]}", GROUPS[args[0]], args[1:]
    command = tyro.extras.subcommand_cli_from_dict(
        commands, prog=program, description=description, args=args
    )
    return replace(command, argv=tuple(args))


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may not cover all of Unicode
        sys.stdout.reconfigure(errors="backslashreplace")
    command = _parse_command(list(sys.argv[1:] if arguments is None else arguments))
    # Suppress the libraries' progress bars and warnings, but not their errors.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    log, handler = logging.getLogger("learnscope"), _TqdmLogHandler()
    is_rank_zero = os.environ.get("RANK", "0") == "0" or not distributed.is_launched()
    log.setLevel(logging.INFO if is_rank_zero else logging.ERROR)
    log.addHandler(handler)
    try:
        if command.IS_DISTRIBUTED:
            stdout = sys.stdout if is_rank_zero else io.StringIO()
            with distributed.across_ranks(), redirect_stdout(stdout):
                command.execute()
        elif is_rank_zero:
            command.execute()
    except BrokenPipeError:  # as in `learnscope search ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (LearnscopeError, OSError) as error:
        log.error("error: %s", error)
        return 1
    except KeyboardInterrupt:
        log.error("Interrupted. Rerun the command to resume.")
        return 130
    finally:
        log.removeHandler(handler)
    return 0


class _TqdmLogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(format_terminal_text(record.getMessage()), file=sys.stderr)
