"""What a release tuned is still what a launch gets, however the kernels have been rewritten since."""

from pathlib import Path

import tilefit.kernels  # noqa: F401
from tilefit.db import transfer
from tilefit.db.lookup import Catalog
from tilefit.db.store import Store
from tilefit.kernels.core.choice import ranked
from tilefit.kernels.core.device import Device
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.program import plan_config
from tilefit.kernels.core.registry import KERNELS

# Exported by the first release: enough of its shipped races to hold every knob value that won in any of them.
EXPORT = Path(__file__).parent / "saved/winners-1.jsonl"


def test_each_is_chosen_and_planned(database):
    transfer.merge([EXPORT], database)
    races, catalog = Store(database).races(), Catalog(database, strict=True)
    assert len(races) == EXPORT.read_text().count('"table": "races"') > 0
    for race in races:
        kernel, device = KERNELS[race.kernel], Device(*race.device)
        problem = kernel.problem(**race.problem)
        choice = next(ranked(kernel, problem, device, catalog))
        assert choice.race == race
        assert race.finalists[0].config.items() <= choice.config.items()
        args = kernel.make_args(problem, Draw("meta"))
        assert plan_config(kernel, problem, args, choice.config, device).launches
