"""Configs, and other values that repeat across many rows."""

from collections.abc import Hashable
from typing import Any

from tilefit.db.records import Fields


def variant_first(config: Fields) -> Fields:
    """The database sorts a config's keys, but its variant says what the others mean."""
    return {"variant": config["variant"], **config} if "variant" in config else config


class Positions(dict[Any, int]):
    """Numbers its keys as they are first asked for."""

    def __missing__(self, key: Hashable) -> int:
        self[key] = len(self)
        return self[key]

    def of_config(self, config: Fields) -> int:
        # With the types, since True and 1 are the same key.
        return self[tuple(config.items()), tuple(map(type, config.values()))]

    def as_configs(self) -> list[Fields]:
        return [variant_first(dict(items)) for items, _ in self]
