"""Finds a model's config.json, and the file beside it that may hold its format: on disk or on the Hugging Face Hub."""

import logging
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ...parsing.documents import load_json
from ...parsing.text import MIB, read_text
from ...parsing.values import located
from .presets import PRESETS
from .section import Section

_MAX_BYTES = 8 * MIB
_CONFIG = "config.json"
_HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>\S+))?")
_LANGUAGE_MODEL_KEYS = ("text_config", "llm_config", "language_config")
_QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")
# The files in which engines look for a format that config.json lacks, and the method of one that names none.
_SIDECARS = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_config.json": None,
    "quant_model_description.json": "modelslim",
}

_Finder = Callable[[str], Path | None]
"""Gives one of a model's files by name, or None if it has no such file."""

_logger = logging.getLogger(__name__)


class ModelConfig(NamedTuple):
    whole: Section
    text: Section
    """The language model: `whole`, unless that wraps it together with a vision or audio encoder."""
    quantization: Section | None = None

    def holder(self, *keys: str) -> tuple[Section, str] | None:
        """Where the first of some fields is that may be written at either level."""
        return next(((section, key) for section in (self.text, self.whole) for key in keys if section.has(key)), None)


def load_config(model: str | Path, *, with_format: bool = True) -> ModelConfig:
    path = Path(os.path.expanduser(model))
    find: _Finder | None = None
    if path.exists() or not (fields := _preset(str(model))):
        file, find = _files(str(model), path)
        fields = _json_object(file, "a model's config.json")
    text = whole = Section(fields)
    for key in _LANGUAGE_MODEL_KEYS:
        text = text.section(key) if text.has(key) else text
    config = ModelConfig(whole, text)
    for section in (whole, text):
        if stated := next(filter(section.get, _QUANTIZATION_KEYS), None):
            return config._replace(quantization=section.section(stated))
    if with_format and find and (sidecar := _sidecar(find)):
        fields["quantization_config"] = sidecar.fields  # `bench --engine` gives the engine this one file.
        return config._replace(quantization=sidecar)
    return config


def _json_object(path: Path, meant: str) -> dict[str, Any]:
    # Of a repeated key, engines take the last.
    if not isinstance(fields := load_json(read_text(path, _MAX_BYTES), dict), dict):
        raise ValueError(f"it is not {meant}, which holds one JSON object")
    return fields


def _sidecar(find: _Finder) -> Section | None:
    for name, method in _SIDECARS.items():
        if path := find(name):
            with located(name):
                fields = _json_object(path, "a quantization config")
            if method == "gptq" and fields.keys() & {"zero_point", "w_bit"}:  # Some AWQ models use GPTQ's file name.
                method = "awq"
            return Section({"quant_method": method} | fields, f"{name}: ")
    return None


def _preset(name: str) -> dict[str, object] | None:
    def plain(text: str) -> str:
        return re.sub(r"[-_.\s]", "", text.lower())

    return next((fields for known, fields in PRESETS.items() if plain(known) == plain(name)), None)


def _files(model: str, path: Path) -> tuple[Path, _Finder | None]:
    if path.is_dir() and not (path := path / _CONFIG).exists():
        raise FileNotFoundError(f"the folder {path.parent} has no {_CONFIG}")
    if path.exists():
        # A folder of many models' configs, under other names, shares no sidecar.
        return path, partial(_beside, path) if path.name.endswith(_CONFIG) else None
    if model.lower().endswith(".json") or not (match := _HUB_ID.fullmatch(model)):
        raise FileNotFoundError(
            f"the model {model} is not a file, a folder, a hub id such as Qwen/Qwen3-8B, or a preset: "
            + ", ".join(PRESETS)
        )
    hub = match["repository"], match["revision"]
    return _download(*hub, _CONFIG), partial(_download_if_any, *hub)


def _beside(config: Path, name: str) -> Path | None:
    path = config.with_name(config.name.removesuffix(_CONFIG) + name)
    return path if os.path.lexists(path) else None  # A broken link must be reported.


def _download(repository: str, revision: str | None, name: str) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(repository, name, revision=revision))
    except Exception as error:  # Which HTTP library raises it depends on the hub's version.
        reason = " ".join(str(error).split()[:60]) or type(error).__name__
        raise FileNotFoundError(
            f"the model {repository} is not a local path, and the hub did not give its {name}: {reason}"
        ) from error


def _download_if_any(repository: str, revision: str | None, name: str) -> Path | None:
    """A hub that does not answer is an error, since the model may be quantized."""
    from huggingface_hub import constants, try_to_load_from_cache, utils

    # The cache knows which files the revision lacks, and the hub's client would retry each for long if it is down.
    if not isinstance(try_to_load_from_cache(repository, name, revision=revision), str | None):
        return None
    try:
        return _download(repository, revision, name)
    except FileNotFoundError as error:
        unanswered = isinstance(error.__cause__, utils.LocalEntryNotFoundError)
        if not isinstance(error.__cause__, utils.EntryNotFoundError) or (unanswered and not constants.HF_HUB_OFFLINE):
            raise FileNotFoundError(f"{error}. --quant gives the format without it") from None
        if unanswered and name == next(iter(_SIDECARS)):
            _logger.warning(f"HF_HUB_OFFLINE is set, so a format in a file such as {name} is seen only if cached")
        return None
