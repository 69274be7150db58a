"""Finds a model's config.json: in a file, a folder, the presets or the Hugging Face Hub."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from ...parsing.documents import load_json
from ...parsing.text import MIB, read_text
from .presets import PRESETS
from .section import Section

_MAX_BYTES = 8 * MIB
_HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>\S+))?")
_LANGUAGE_MODEL_KEYS = ("text_config", "llm_config", "language_config")


class ModelConfig(NamedTuple):
    whole: Section
    text: Section
    """The language model: `whole`, unless that wraps it together with a vision or audio encoder."""

    def holder(self, *keys: str) -> tuple[Section, str] | None:
        """Where the first of some fields is that may be written at either level."""
        return next(((section, key) for section in (self.text, self.whole) for key in keys if section.has(key)), None)


def load_config(model: str | Path) -> ModelConfig:
    path = Path(os.path.expanduser(model))
    if not path.exists() and (preset := _preset(str(model))):
        fields = preset
    else:
        fields = load_json(read_text(_config_file(str(model), path), _MAX_BYTES), dict)
    if not isinstance(fields, dict):
        raise ValueError("it is not a model's config.json, which holds one JSON object")
    text = whole = Section(fields)
    for key in _LANGUAGE_MODEL_KEYS:
        text = text.section(key) if text.has(key) else text
    return ModelConfig(whole, text)


def _preset(name: str) -> dict[str, object] | None:
    def plain(text: str) -> str:
        return re.sub(r"[-_.\s]", "", text.lower())

    return next((fields for known, fields in PRESETS.items() if plain(known) == plain(name)), None)


def _config_file(model: str, path: Path) -> Path:
    if path.is_dir():
        if not (path / "config.json").exists():
            raise FileNotFoundError(f"the folder {path} has no config.json")
        return path / "config.json"
    if path.exists():
        return path
    if model.lower().endswith(".json") or not (match := _HUB_ID.fullmatch(model)):
        raise FileNotFoundError(
            f"the model {model} is not a file, a folder, a hub id such as Qwen/Qwen3-8B, or a preset: "
            + ", ".join(PRESETS)
        )
    return _download(match["repository"], match["revision"])


def _download(repository: str, revision: str | None) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(repository, "config.json", revision=revision))
    except Exception as error:  # Which HTTP library raises it depends on the hub's version.
        reason = " ".join(str(error).split()[:60]) or type(error).__name__
        raise FileNotFoundError(
            f"the model {repository} is not a local path, and the hub did not give its config.json: {reason}"
        ) from None
