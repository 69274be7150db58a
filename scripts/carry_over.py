"""Keeps the shipped races fresh across an edit that leaves their launches as they were. It needs no GPU.

Each stale finalist is planned and compiled here, and in a checkout of the source that it was timed on. If every binary
and argument is the same, its time still holds, and it gets the present fingerprint. The rest need `make shipped`.
"""

import argparse
import functools
import hashlib
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import tilefit.kernels  # noqa: F401
from tilefit.db.location import SHIPPED
from tilefit.db.records import Finalist, Race, canonical, new_id
from tilefit.db.store import Store
from tilefit.kernels.core.binaries import Binary
from tilefit.kernels.core.device import Device
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.plan import Descriptor
from tilefit.kernels.core.program import plan_config
from tilefit.kernels.core.registry import KERNELS

Entry = tuple[str, dict[str, Any], dict[str, Any], Device]
"""A kernel's name, a problem, a config and a device."""


@functools.cache
def machine_code(binary: Binary) -> tuple[str, int]:
    compiled = binary.compile()
    return hashlib.sha256(compiled.kernel).hexdigest(), compiled.metadata.shared


def layout(value: Any) -> Any:
    if isinstance(value, Descriptor):
        return layout(value.tensor), tuple(value.block), str(value.layout)
    if isinstance(value, torch.Tensor):
        return value.dtype, tuple(value.shape), value.stride(), value.storage_offset()
    return value


def described(entry: Entry) -> tuple[str, list[Any]]:
    """Its variant's fingerprint, and all that reaches the GPU."""
    name, fields, stored, device = entry
    kernel = KERNELS[name]
    problem, variant = kernel.problem(**fields), kernel.variant(stored["variant"])
    plan = plan_config(
        kernel, problem, kernel.make_args(problem, Draw("meta")), {**variant.absent_knobs, **stored}, device
    )
    launches = []
    for launch in plan.launches:
        binary = Binary.of(launch, device.arch)
        arguments = [layout(value) for _, value in binary.passed(launch.arguments)]
        launches.append((machine_code(binary), launch.grid, launch.paired, binary.options, arguments))
    return variant.fingerprint, launches


def described_by(checkout: Path, entries: list[Entry]) -> list[tuple[str, list[Any]]]:
    subprocess.run(["make", "--silent", "-C", checkout, "build/tree"], check=True)
    variables = {"PYTHONPATH": str(checkout.resolve() / "build/tree"), "TRITON_DISABLE_LINE_INFO": "1"}
    command = [sys.executable, "-P", __file__, "--answer", str(checkout)]
    done = subprocess.run(
        command, input=pickle.dumps(entries), stdout=subprocess.PIPE, env=os.environ | variables, check=True
    )
    return pickle.loads(done.stdout)


def present_fingerprint(race: Race, finalist: Finalist) -> str:
    return KERNELS[race.kernel].facts.fingerprints[str(finalist.config["variant"])]


def carry_over(earlier: Path) -> None:
    store = Store(SHIPPED, read_only=True)
    races = store.races()
    stale = [
        (race, each) for race in races for each in race.finalists if each.fingerprint != present_fingerprint(race, each)
    ]
    stale.sort(key=lambda pair: (pair[0].kernel, canonical(pair[1].config)))  # Neighbours then share their binaries.
    entries = [(race.kernel, dict(race.problem), dict(each.config), Device(*race.device)) for race, each in stale]
    before, after = (described_by(checkout, entries) for checkout in (earlier, Path(__file__).parents[1]))

    changed: Counter[str] = Counter()
    finalists = {race.id: list(race.finalists) for race in races}
    for (race, each), old, (fingerprint, launches) in zip(stale, before, after, strict=True):
        if old == (each.fingerprint, launches):
            finalists[race.id][race.finalists.index(each)] = each._replace(fingerprint=fingerprint)
        else:
            changed[f"{race.kernel} {each.config['variant']}"] += 1
    # Merging takes a race for immutable, so an altered one needs an id of its own.
    ids = {race.id: race.id if list(race.finalists) == finalists[race.id] else new_id() for race in races}
    renewed = [replace(race, id=ids[race.id], finalists=tuple(finalists[race.id])) for race in races]
    searches = [replace(search, id=ids[search.id]) for search in store.searches()]
    with tempfile.TemporaryDirectory() as folder:
        scratch = Store(Path(folder, "shipped.sqlite"))
        scratch.add([*store.runs(), *renewed, *searches, *store.benchmarks()])
        scratch.database.copy_to(SHIPPED)
    print(f"{len(stale) - changed.total()} of {len(stale)} stale finalists are unchanged. The others: {dict(changed)}")


def answer() -> None:
    """For `described_by`, in a process that imports one checkout's kernels."""
    with multiprocessing.Pool() as pool:
        sys.stdout.buffer.write(pickle.dumps(pool.map(described, pickle.load(sys.stdin.buffer), chunksize=200)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="of the source that the shipped races were timed on")
    parser.add_argument("--answer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.answer:
        return answer()
    if not (options.checkout / "kernels").is_dir():
        parser.error(f"{options.checkout} is not a checkout of tilefit")
    carry_over(options.checkout)


if __name__ == "__main__":
    main()
