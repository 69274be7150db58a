"""`tilefit explain`."""

from typing import Annotated, Any

import typer

from tilefit.cli.output import AsJson, Database, Imports, print_json, print_table
from tilefit.cli.progress import microseconds, speed_up
from tilefit.cli.selection import selected
from tilefit.db.records import INTERPRETER_NAME, words

_SOURCES = {
    "user": "a race in your database",
    "shipped": "a race in the shipped database",
    "nearest": "the race of the nearest tuned problem",
    "heuristic": "the heuristic",
}


def explain(
    op: Annotated[str, typer.Argument(metavar="OP", help="An operator.")],
    fields: Annotated[
        list[str] | None, typer.Argument(metavar="KEY=VALUE...", help="One problem, as in m=24 n=4096 k=7168.")
    ] = None,
    device: Annotated[
        str | None, typer.Option(metavar="NAME", help="A device that has races, as in h100. By default this one.")
    ] = None,
    imports: Imports = None,
    db: Database = None,
    as_json: AsJson = False,
) -> None:
    """Show which config a launch gets, from where, and on what evidence."""
    from tilefit.db.lookup import Catalog
    from tilefit.kernels.custom import load_user_kernels
    from tilefit.tuner.explanation import explanation, named_device

    load_user_kernels(imports)
    jobs = selected(op, fields)
    if len(jobs) != 1:
        raise ValueError(f"explain takes one problem, and these words name {len(jobs)}; give each key one value")
    catalog = Catalog(db, strict=True)
    found = explanation(jobs[0], named_device(device, catalog), catalog)
    if as_json:
        print_json(found)
    else:
        _print(found)


def _print(found: dict[str, Any]) -> None:
    print(f"{found['op']} {words(found['problem'])} on {found['device']}")
    print(f"config: {words(found['config'])}")
    print(f"source: {found['source']}, {_SOURCES[found['source']]}")
    if race := found["race"]:
        print(f"race:   {words(race['problem'])} on {race['device']}, Triton {race['triton']}, {race['created'][:10]}")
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
    for line in found["notes"]:
        print(line)


COMMANDS = [explain]
