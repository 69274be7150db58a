"""Values as people write them."""

import contextlib
import re
import reprlib
from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral
from typing import Any

from tilefit.db.settings import BOOLEANS

CUT_NUMBER = re.compile(r"\b[1-9]\d{0,2},0\d\d\b")
"""A comma that can only mark thousands, since nobody pads the next value with a zero."""
THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+")

_DTYPES = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "half": "fp16",
    "float32": "fp32",
    "float": "fp32",
    "float8_e4m3fn": "fp8",
    "e4m3": "fp8",
    "float8_e5m2": "e5m2",
}
_brief = reprlib.Repr()
_brief.maxlevel = 2
_brief.maxstring = 80


def shown(value: Any) -> str:
    """A value for an error message, however large it is."""
    return _brief.repr(value)


@contextlib.contextmanager
def located(place: object) -> Iterator[None]:
    """Puts a file's name or a line's number before the message of a `ValueError`."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def parse_words(words: Iterable[str]) -> dict[str, list[str]]:
    """`["m=1,16", "n=64"]` as `{"m": ["1", "16"], "n": ["64"]}`."""
    fields: dict[str, list[str]] = {}
    text = " ".join(" ".join(words).split())
    for word in re.sub(r" ?([=,]) ?(?! ?\w+ ?=)", r"\1", text).split():
        key, equals, values = word.partition("=")
        if not (key and equals):
            raise ValueError(f"expected key=value, as in m=1,16, but got {shown(word)}")
        if key in fields:
            raise ValueError(f"{key} is given twice; list its values once, as in {key}=1,16")
        fields[key] = as_list(key, values)
    return fields


def as_list(key: str, values: Any) -> list[Any]:
    """The values of one key, from a value, a list or comma-separated text."""
    if isinstance(values, str):
        if CUT_NUMBER.search(values):
            raise ValueError(f"{key} is {shown(values)}: commas separate values, so write numbers without them")
        values = [each for each in map(str.strip, values.split(",")) if each]
    elif not isinstance(values, list | tuple | range):
        return [values]
    if not values:
        raise ValueError(f"{key} has no value")
    return values


def powers_of_two(text: str) -> bool:
    """Whether digits between commas are all powers of two, and so more likely a list than one number."""
    return all(int(each).bit_count() == 1 and not each.startswith("0") for each in text.split(","))


def require_plain_list(key: str, text: str) -> None:
    """Refuses a list in which a comma may mark thousands: in a round size, or where other commas have a space."""
    runs = re.split(r",\s+", text)
    for run in runs:
        if THOUSANDS.fullmatch(run) and not powers_of_two(run):
            if runs[1:] or int(run.replace(",", "")[-9:]) % 64 == 0:
                raise ambiguous(key, run)


def ambiguous(key: str, text: str) -> ValueError:
    return ValueError(
        f"{key} is {shown(text)}, which may be one number or several; leave its commas out, or put a space after each"
    )


def whole_number(key: str, value: Any) -> int:
    if isinstance(value, str) and (match := re.fullmatch(r"\s*([+-]?\d{1,40})(\.0{1,2})?\s*", value)):
        return int(match[1])
    if (isinstance(value, Integral) and not isinstance(value, bool)) or (type(value) is float and value.is_integer()):
        return int(value)
    raise ValueError(f"{key} must be a whole number, got {shown(value)}")


def positive(key: str, value: Any) -> int:
    number = whole_number(key, value)
    if number < 1:
        raise ValueError(f"{key} must be at least 1, got {number}")
    return number


def dtype_name(text: str) -> str:
    """`torch.bfloat16` and `BF16` as `bf16`."""
    name = text.strip().lower().removeprefix("torch.")
    return _DTYPES.get(name, name)


def converted(key: str, value: Any, kind: type, choices: Sequence[Any]) -> Any:
    if kind is int:
        return whole_number(key, value)
    if isinstance(value, list | tuple | dict) or value is None:
        raise ValueError(f"{key} must be a single value, got {shown(value)}")
    text = str(value).strip()
    if kind is bool:
        if text.lower() not in BOOLEANS:
            raise ValueError(f"{key} must be true or false, got {shown(value)}")
        return BOOLEANS[text.lower()]
    spellings = {str(choice).lower(): choice for choice in choices}
    return spellings.get(text.lower(), spellings.get(dtype_name(text), text))
