"""The settings of a whole engine: its loop and its frontend."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from inflight.engine.build import LoopSettings
from inflight.settings import setting


@dataclass(frozen=True, kw_only=True)
class EngineSettings(LoopSettings):
    chat_template: Path | None = setting(None, "A Jinja file to use in place of the model's chat template.")

    @staticmethod
    def given(model: "str | Path | EngineSettings | None", values: Mapping[str, Any]) -> "EngineSettings":
        """From the arguments of an engine's constructor."""
        if isinstance(model, EngineSettings):
            return model.updated(values)
        return EngineSettings.of({"model": model, **values})

    def for_loop(self) -> LoopSettings:
        """Without what subclasses add, such as API keys: the loop writes its settings to the step log."""
        return LoopSettings(**{each.name: getattr(self, each.name) for each in fields(LoopSettings)})
