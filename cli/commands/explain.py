"""`tilefit explain`."""

from typing import Annotated, Any

import typer

from tilefit.db.location import locate
from tilefit.db.records import INTERPRETER_NAME, words
from tilefit.tuner.run.request import Request

from ..options import AsJson, Database, Imports, TargetDevice, warn_if_missing
from ..output import microseconds, print_json, print_table, print_text, speed_up

_SOURCES = {
    "user": "a race in your database",
    "shipped": "a race in the shipped database",
    "nearest": "the race of the nearest tuned problem",
    "heuristic": "since no race applies",
    "triton": "whose own autotuner chooses, since no race applies",
}


def explain(
    op: Annotated[str, typer.Argument(metavar="OP", help="An operator, or a kernel that `tilefit run` has tuned.")],
    fields: Annotated[
        list[str] | None, typer.Argument(metavar="KEY=VALUE", help="One problem, as in m=24 n=4096 k=7168.")
    ] = None,
    device: TargetDevice = None,
    imports: Imports = None,
    db: Database = None,
    as_json: AsJson = False,
) -> None:
    """Show which config a launch gets, from where, and on what evidence."""
    from tilefit.db.lookup import Catalog
    from tilefit.tuner.run.devices import target_device
    from tilefit.tuner.run.explanation import autotuned_explanation, explanation

    request = Request(op=op, words=fields or (), imports=imports or (), db=db)
    warn_if_missing(db)
    catalog = Catalog(db, strict=True)
    if key := request.autotuned_key():
        found = autotuned_explanation(key, target_device(device, catalog), catalog)
    else:
        flags = [word for module in imports or () for word in ("--import", module)]
        flags += ["--db", str(locate(db))] if db else []
        found = explanation(request.job("explain"), target_device(device, catalog), catalog, flags)
    if as_json:
        print_json(found)
    else:
        _print(found)


def _print(found: dict[str, Any]) -> None:
    print_text(f"{found['op']} {words(found['problem'])} on {found['device']}")
    if found["config"]:
        print_text(f"config: {words(found['config'])}")
    print(f"source: {found['source']}, {_SOURCES[found['source']]}")
    if race := found["race"]:
        print_text(
            f"race:   {words(race['problem'])} on {race['device']}, Triton {race['triton']}, {race['created'][:10]}"
        )
        if race["device"] == INTERPRETER_NAME:
            print("These times are the interpreter's, not a GPU's.")
        numeric = "µs", "±", "vs heuristic"
        rows = (
            (
                *(microseconds(each["us"]), microseconds(each["spread"])),
                *(speed_up(race["heuristic_us"], each["us"]), words(each["config"])),
            )
            for each in race["finalists"]
        )
        print_table((*numeric, "finalist"), rows, numeric=numeric)
    if other := found["other_layouts"]:
        print_text(f"With another layout a slower config may run, since {other['reason']}: {words(other['config'])}")
    for line in found["notes"]:
        # The remedy stays on one line, so that it can be copied.
        (print if ": tilefit tune " in line else print_text)(line)
