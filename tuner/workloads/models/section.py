"""One mapping of a config.json, whose errors name the field."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...parsing.values import shown, whole_number
from ..jobs import MAX_SIZE


@dataclass(frozen=True)
class Section:
    """A field that is null counts as absent."""

    fields: Mapping[str, Any]
    prefix: str = ""

    def get(self, key: str, default: Any = None) -> Any:
        value = self.fields.get(key)
        return default if value is None else value

    def has(self, key: str) -> bool:
        return self.get(key) is not None

    def named(self, key: str) -> str:
        return self.prefix + key

    def unsupported(self, key: str, expected: str) -> ValueError:
        return ValueError(f"{self.named(key)} is {shown(self.get(key))}, but must be {expected}")

    def required(self, key: str, default: Any = None) -> Any:
        if (value := self.get(key, default)) is None:
            raise ValueError(f"{self.named(key)} is missing")
        return value

    def size(self, key: str, default: int | None = None, *, least: int = 1, most: int = MAX_SIZE) -> int:
        value = whole_number(self.named(key), self.required(key, default))
        if not least <= value <= most:
            raise self.unsupported(key, f"at least {least}" if value < least else f"within the limit of {most:,}")
        return value

    def choice(self, key: str, choices: Collection[Any], default: Any = None) -> Any:
        value = self.required(key, default)
        for choice in choices:
            if value == choice or str(value).strip().lower() == str(choice).lower():
                return choice
        raise self.unsupported(key, " or ".join(str(choice).lower() for choice in choices))

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self.choice(key, (True, False), default))

    def items(self, key: str, kind: type) -> list[Any]:
        values = self.get(key, [])
        if not isinstance(values, list) or not all(isinstance(value, kind) for value in values):
            raise self.unsupported(key, f"a list of {kind.__name__}")
        return values

    def spelled(self, *keys: str) -> str:
        """The first that is present of several names for one field."""
        if (key := next(filter(self.has, keys), None)) is None:
            raise ValueError(f"{' or '.join(map(self.named, keys))} is missing")
        return key

    def per_layer(self, key: str, layers: int, known: Sequence[Any]) -> list[Any]:
        """A list with an entry for each layer, which may go on to the speculative layers. Empty if it is absent."""
        values = self.items(key, type(known[0]))
        if values and (len(values) < layers or not set(values) <= set(known)):
            raise self.unsupported(key, f"one of {', '.join(map(str, known))} for each of the {layers} layers")
        return values[:layers]

    def changed(self, fields: Mapping[str, Any]) -> "Section":
        return Section({**self.fields, **fields}, self.prefix)

    def section(self, key: str) -> "Section":
        if not isinstance(fields := self.required(key), dict):
            raise self.unsupported(key, "a mapping")
        return Section(fields, f"{self.named(key)}.")
