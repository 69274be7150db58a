"""What `tune` and `bench` print on stderr while they run and when they end."""

import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from tilefit.tuner.results import AnyResult, Result, troubles

from .output import note

if TYPE_CHECKING:
    from tilefit.kernels.core.device import Device


def follow(
    devices: "Sequence[Device]",
    verb: str,
    results: Iterable[AnyResult],
    total: int,
    line: Callable[[AnyResult], str | None],
) -> list[AnyResult]:
    """Collects results under a progress bar, or with a line for each where stderr is no terminal."""
    if any(device.interprets for device in devices):
        note("Kernels run in Triton's interpreter, on the CPU. These times are the interpreter's, not a GPU's.")
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    is_terminal = sys.stderr.isatty()
    collected: list[AnyResult] = []
    try:
        with Progress(*columns, console=Console(stderr=True), transient=True, disable=not is_terminal) as progress:
            bar = progress.add_task(f"{verb} on {', '.join(device.name for device in devices)}", total=total)
            for result in results:
                collected.append(result)
                progress.advance(bar)
                if not is_terminal and (text := line(result)):
                    note(f"[{len(collected)}/{total}] {result.op} {result.label}: {text}")
    except KeyboardInterrupt:
        note(f"Interrupted after {len(collected)} of {total} problems. Finished ones are stored.")
        raise
    return collected


def note_time(seconds_by_activity: Mapping[str, float], binaries: int, began: float) -> None:
    total = time.monotonic() - began
    spent = dict(seconds_by_activity)
    spent["the rest"] = total - sum(spent.values())
    parts = ", ".join(f"{activity} {seconds:.1f}" for activity, seconds in spent.items() if seconds >= 0.05)
    compiled = f" with {binaries} binaries" if binaries else ""
    note(f"{total:.1f} s{compiled}: {parts}.")


def exit_on_trouble(results: Sequence[Result], advice: str | None) -> None:
    if messages := troubles(results, advice):
        note("\n".join(f"error: {message}" for message in messages))
        raise typer.Exit(1)
