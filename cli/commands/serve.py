"""`tilefit serve`."""

import contextlib
import signal
from typing import Annotated

import typer

from tilefit.db.records import words
from tilefit.db.settings import seconds
from tilefit.tuner.settings import Settings

from ..options import Database, Imports, Timeout, Trials
from ..output import microseconds, note

Once = Annotated[bool, typer.Option("--once", help="Exit when the queue has nothing more for this kind of device.")]


def serve(
    once: Once = False,
    trials: Trials = Settings.trials,
    timeout: Timeout = None,
    imports: Imports = None,
    db: Database = None,
) -> None:
    """Tune the problems that serving processes report as missed (TILEFIT_REPORT=1), most valuable first."""
    from tilefit.db.location import locate
    from tilefit.tuner.workers.crew import Crew

    settings, limit, location = Settings(trials=trials), seconds("--timeout", timeout), locate(db)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that a container's stop gives the leases back.
    with contextlib.suppress(KeyboardInterrupt), Crew() as crew:
        from tilefit.kernels.custom import load_user_kernels
        from tilefit.tuner.run.session import Session
        from tilefit.tuner.service.desk import Desk
        from tilefit.tuner.service.serving import Service

        load_user_kernels(imports)
        desk = Desk(location)
        try:
            with Session(timeout=limit, crew=crew) as session:
                note(f"Serving {session.device.name} from {location}.")
                for result in Service(session, desk, settings, note).run(once=once):
                    outcome = result.error or f"{microseconds(result.us)} µs"
                    print(f"{result.status} {result.op} {words(result.problem)}: {outcome}", flush=True)
        finally:
            if desk.store.advice:
                note(f"warning: {desk.store.advice}")


COMMANDS = [serve]
