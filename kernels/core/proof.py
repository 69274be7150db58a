"""Gluon's API moves between Triton releases. Under an untested one, a Gluon variant first has to pass a race."""

import functools
import warnings

from tilefit.db.lookup import Catalog
from tilefit.db.records import TESTED_TRITONS, minor_version

from .device import Device
from .spec import Kernel, Variant

PROVING_COMMAND = "tilefit tune --suite --force"


def is_locked(kernel: Kernel, variant: Variant, device: Device, catalog: Catalog) -> bool:
    return (
        variant.needs_proof
        and variant.runs_on(device)
        and minor_version(kernel.facts.triton) not in TESTED_TRITONS
        and not catalog.has_raced(kernel.facts, variant.name, device.id)
    )


@functools.cache
def warn_of_lock(triton: str) -> None:
    """Once in a process."""
    warnings.warn(
        f"tilefit: Triton {minor_version(triton)} is not a tested release ({', '.join(TESTED_TRITONS)}), so the "
        f"fastest kernels stay off until they have been checked under it. To check them: {PROVING_COMMAND}",
        stacklevel=2,
    )
