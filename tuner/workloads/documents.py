"""Reads JSON and YAML that came from anywhere, within limits that keep a bad file from stalling the process."""

import json
from typing import Any

import yaml

MAX_DEPTH = 32
_MAX_YAML_VALUES = 200_000
_TOO_DEEP = f"it is nested more deeply than the limit of {MAX_DEPTH} levels"
_YamlLoader = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader


def load_json(text: str) -> Any:
    try:
        document = json.loads(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON: {error}") from None
    level = [document]
    for _ in range(MAX_DEPTH + 1):
        containers = (each.values() if isinstance(each, dict) else each for each in level if type(each) in (dict, list))
        level = [child for children in containers for child in children]
    if level:
        raise ValueError(_TOO_DEEP)
    return document


def load_yaml(text: str) -> list[Any]:
    """Each document of a stream."""
    try:
        _require_modest(text)
        return [document for document in yaml.load_all(text, _YamlLoader) if document is not None]
    except yaml.YAMLError as error:
        reason = " ".join(str(error).split())
        # libyaml scans ahead, and so may meet a limit of its own first.
        raise ValueError(_TOO_DEEP if "nesting depth" in reason else f"it is not valid YAML: {reason}") from None


def _require_modest(text: str) -> None:
    """Measures the stream with its aliases expanded, without building it."""
    values = 0
    anchored: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _YamlLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            anchored[anchor] = values - start
        values += anchored.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        if values > _MAX_YAML_VALUES:
            raise ValueError(f"it holds more values than the limit of {_MAX_YAML_VALUES:,}")
