"""Reads JSON and YAML that came from anywhere, within limits that keep a bad file from stalling the process."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import yaml

from .values import located, require_plain_list, shown

MAX_DEPTH = 32
_MAX_YAML_VALUES = 200_000
_TOO_DEEP = f"it is nested more deeply than the limit of {MAX_DEPTH} levels"
_SafeLoader: Any = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader

Lines = dict[str, int]
"""The line of each of a value's keys, and its own under the empty one."""


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A JSON object, unless it has a key twice."""
    if len(fields := dict(pairs)) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        first, second, *_ = (value for each, value in pairs if each == key)
        raise ValueError(f"{shown(key)} is given twice, as {shown(first)} and as {shown(second)}")
    return fields


def load_json(text: str, object_of: Callable[[list[tuple[str, Any]]], Any] = unique_keys) -> Any:
    try:
        document = json.loads(text, object_pairs_hook=object_of)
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


class _YamlLoader(_SafeLoader):
    """Refuses or leaves as text what YAML would read otherwise than a person does, and notes each value's line."""

    # YAML 1.1 reads 016 as 14, 1:30 as 90 and 4.000 as 4.
    _MISREAD_NUMBER = re.compile(r"[+-]?0[\d_]+|.*:.*|[1-9]\d{0,2}\.\d{3}")

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.lines: dict[int, Lines] = {}

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        is_number = isinstance(node, yaml.ScalarNode) and node.tag.endswith((":int", ":float"))
        is_misread = is_number and self._MISREAD_NUMBER.fullmatch(node.value)
        value = node.value if is_misread else super().construct_object(node, deep)
        parts = {str(key.value): key for key, _ in node.value} if isinstance(node, yaml.MappingNode) else {}
        self.lines[id(value)] = {key: part.start_mark.line + 1 for key, part in (parts | {"": node}).items()}
        return value


def load_yaml(text: str) -> tuple[list[Any], dict[int, Lines]]:
    """Each document of a stream, and the lines of their mappings and strings by `id`."""
    try:
        _require_modest(text)
        loader, documents = _YamlLoader(text), []
        while loader.check_node():
            node = loader.get_node()
            _check_slips(node)
            documents.append(loader.construct_document(node))
        return [document for document in documents if document is not None], loader.lines
    except RecursionError:  # Aliases can nest without end.
        raise ValueError(_TOO_DEEP) from None
    except yaml.YAMLError as error:
        reason = " ".join(str(error).split())
        # libyaml scans ahead, and so may meet a limit of its own first.
        raise ValueError(_TOO_DEEP if "nesting depth" in reason else f"it is not valid YAML: {reason}") from None


def _check_slips(node: yaml.Node) -> None:
    """Refuses a key that is repeated, a value that a comma has cut, and entries that a stray quote has swallowed."""
    if isinstance(node, yaml.ScalarNode) and node.style in ('"', "'") and node.end_mark.line > node.start_mark.line:
        if re.search(r"\s- [^:=]{1,100}[:=]", node.value):
            raise ValueError(f"line {node.start_mark.line + 1} opens a quote that takes in the next entry")
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _check_slips(item)
    if not isinstance(node, yaml.MappingNode):
        return
    seen = set()
    for key, value in node.value:
        name, line = str(key.value), key.start_mark.line + 1
        if node.flow_style and value.value == "" and not value.style:
            raise ValueError(
                f"line {line}: {shown(name)} has no value; between braces a comma ends a value, "
                "so write a list as [1, 16] and a number as 7168, and put a space after each colon"
            )
        if name in seen and name != "<<":
            raise ValueError(f"line {line}: {shown(name)} is given twice in one mapping")
        seen.add(name)
        if isinstance(value, yaml.SequenceNode) and all(isinstance(item, yaml.ScalarNode) for item in value.value):
            if ", " in (typed := _as_typed(value.value)):  # Brackets make [7,168] a list.
                with located(f"line {line}"):
                    require_plain_list(name, typed)
        _check_slips(value)


def _as_typed(items: list[yaml.ScalarNode]) -> str:
    """A list's text, with a space after each comma but those between two bare values that touch it."""
    text = [item.value for item in items[:1]]
    for before, item in itertools.pairwise(items):
        touches = item.start_mark.index == before.end_mark.index + 1 and not (before.style or item.style)
        text += ["," if touches else ", ", item.value]
    return "".join(text)


def _require_modest(text: str) -> None:
    """Measures the stream with its aliases expanded, without building it."""
    values = 0
    anchored: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _SafeLoader):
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
