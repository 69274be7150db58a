"""`tilefit serve`."""

import contextlib
import signal
from typing import Annotated

import typer

from tilefit.db.location import locate
from tilefit.db.records import words
from tilefit.db.settings import seconds
from tilefit.tuner.settings import Settings
from tilefit.tuner.workers.pool import Pool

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
    settings, limit, location = Settings(trials=trials), seconds("--timeout", timeout), locate(db)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that a container's stop gives the leases back.
    with contextlib.suppress(KeyboardInterrupt), Pool.for_tuning() as pool:
        from tilefit.kernels.custom import load_user_kernels
        from tilefit.tuner.run.session import Session
        from tilefit.tuner.service.queue_client import QueueClient
        from tilefit.tuner.service.serving import QueueTuner

        load_user_kernels(imports)
        client = QueueClient(location)
        try:
            with Session(timeout=limit, pool=pool) as session:
                note(f"Serving {session.device.name} from {location}.")
                for result in QueueTuner(session, client, settings, note).run(once=once):
                    outcome = result.error or f"{microseconds(result.us)} µs"
                    print(f"{result.status} {result.op} {words(result.problem)}: {outcome}", flush=True)
        finally:
            if client.store.advice:
                note(f"warning: {client.store.advice}")
