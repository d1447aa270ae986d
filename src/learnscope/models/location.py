"""Where a named model's files are: a local directory, or a Hub repository at a revision."""

import os
from dataclasses import dataclass
from pathlib import Path

from learnscope.errors import LearnscopeError


@dataclass(frozen=True)
class ModelLocation:
    name: str
    revision: str | None = None

    @staticmethod
    def parse(source: str | os.PathLike[str]) -> "ModelLocation":
        path = Path(source).expanduser()
        if path.is_dir():
            if not any((path / name).exists() for name in ("config.json", "adapter_config.json")):
                raise LearnscopeError(
                    f"{path} holds no model (no config.json or adapter_config.json). Pass the "
                    "model's own directory or, for an unfinished fine-tune, repeat its command."
                )
            return ModelLocation(str(path.resolve()))
        if path.exists() or str(source).startswith(("/", ".", "~")):
            raise LearnscopeError(f"There is no model directory at {path}. Check the path.")
        name, _, revision = str(source).partition("@")
        return ModelLocation(name, revision or None)

    def find_file(self, name: str) -> Path | None:
        from transformers.utils import cached_file

        path = cached_file(
            self.name, name, revision=self.revision, _raise_exceptions_for_missing_entries=False
        )
        return Path(path) if path else None

    def pin_revision(self) -> "ModelLocation":
        """Fix a Hub name to the commit that its files are read from."""
        if Path(self.name).is_dir():
            return self
        config_file = self.find_file("adapter_config.json") or self.find_file("config.json")
        return ModelLocation(self.name, config_file.parent.name) if config_file else self

    def __str__(self) -> str:
        return f"{self.name}@{self.revision}" if self.revision else self.name
