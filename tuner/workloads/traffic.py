"""The jobs in a recording of traffic."""

import io
import json
import logging
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from tilefit.kernels.core.registry import find
from tilefit.kernels.traffic import log

from ..parsing.documents import unique_keys
from ..parsing.values import located, positive, shown, whole_number
from .jobs import Job, crossed, merged, require_few

_MAX_BATCH_SIZES = 32

_logger = logging.getLogger(__name__)


def recorded_jobs(text: str) -> list[Job]:
    shapes: dict[object, list[tuple[int, log.Entry]]] = defaultdict(list)
    for entry in log.summed(_entries(text)):
        shape, kernel = dict(entry.problem), find(entry.op).kernel
        batch = kernel.batch or ""
        if all(shape.get(key) != 0 for key in (batch, *kernel.sizes)):  # An empty call has nothing to tune.
            size = int(shape.pop(batch, 1))
            shapes[entry.op, *shape.items()].append((size, entry))
    entries = [entry for sizes in shapes.values() for entry in _thinned(sizes)]
    require_few(len(entries))
    if (recorded := sum(map(len, shapes.values()))) > len(entries):
        _logger.warning(
            f"keeping {len(entries):,} of {recorded:,} recorded problems; the rest have batch sizes near them"
        )
    jobs: list[Job] = []
    for op, problem, calls, missed in entries:
        try:
            jobs += (replace(job, missed=missed) for job in crossed(find(op), problem, calls))
        except ValueError as error:  # Operators run some odd problems that the tuner cannot make inputs for.
            _logger.warning(f"passing over a recorded problem: {error}")
    return merged(job for job in jobs if job.count)


def _entries(text: str) -> Iterator[log.Entry]:
    """A killed rank may leave a line unfinished, which is passed over. A whole line must be right."""
    decoder = json.JSONDecoder(object_pairs_hook=unique_keys)
    damaged = []
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if not (line := line.strip().lstrip("\ufeff")):
            continue
        with located(f"line {number}"):
            try:
                row = decoder.decode(line)
            except (json.JSONDecodeError, RecursionError):
                row = None
            match row:
                case {"format": log.FORMAT}:  # Files that were concatenated repeat the header.
                    if (version := row.get("version")) != log.VERSION:
                        raise ValueError(
                            f"it is a version {shown(version)} recording, and this tilefit reads version {log.VERSION}"
                        )
                case {"op": str(op), "problem": dict(problem), "count": calls} if all(
                    isinstance(value, int | float | str) for value in problem.values()
                ):
                    calls, missed = whole_number("count", calls), whole_number("missed", row.get("missed", 0))
                    if min(calls, missed) < 0:
                        raise ValueError(f"count and missed must be 0 or more, got {calls} and {missed}")
                    if (batch := find(op).kernel.batch) and problem.get(batch, 0) != 0:
                        problem[batch] = positive(batch, problem[batch])
                    yield log.Entry(op, problem, calls, missed)
                case _:
                    damaged.append(number)
    if damaged:
        _logger.warning(f"passing over {len(damaged)} damaged or unfinished lines of the recording: {shown(damaged)}")


def _thinned(sizes: list[tuple[int, log.Entry]]) -> Iterator[log.Entry]:
    """One shape's entries. Prefill has nearly every batch size, so then the commonest stands for each half octave."""
    crowded = len(sizes) > _MAX_BATCH_SIZES
    bands: dict[int, list[log.Entry]] = defaultdict(list)
    for batch, entry in sizes:
        bands[math.ceil(2 * math.log2(batch)) if crowded else batch].append(entry)
    for band in bands.values():
        commonest = max(band, key=lambda entry: entry.calls)
        yield commonest._replace(calls=sum(each.calls for each in band), missed=sum(each.missed for each in band))
