"""The device that `--device` names."""

import re
from collections.abc import Iterable

from tilefit.db.lookup import Catalog
from tilefit.db.records import DeviceId
from tilefit.kernels.core.device import INTERPRETER, Device, default_torch_device, identify, normalized_name

_USUAL_SM_COUNTS = {80: 108, 86: 72, 89: 142, 90: 132, 100: 148, 120: 188}
"""Of the A100, A10, L40S, H100 SXM, B200 and RTX PRO 6000."""


def named_device(name: str | None, devices: Iterable[Device | DeviceId]) -> Device:
    """This machine's device, or the known one whose name has all the words of `name`."""
    if name is None:
        return identify(default_torch_device())
    known = sorted({INTERPRETER, identify(default_torch_device()), *(Device(*each) for each in devices)})
    wanted = normalized_name(name)
    found = [each for each in known if each.name == wanted]
    found = found or [each for each in known if set(wanted.split("-")) <= set(each.name.split("-"))]
    if len(found) != 1:
        listed = ", ".join(each.name for each in found or known)
        raise ValueError(f"{'several devices match' if found else 'no device matches'} {name!r}; choose from {listed}")
    return found[0]


def target_device(name: str | None, catalog: Catalog) -> Device:
    """This machine's device, one that the databases know, or an architecture such as `sm_90` or `sm_90:114`."""
    match = re.fullmatch(r"sm_?(\d{2,3})a?(?::([1-9]\d{0,3}))?", (name or "").strip().lower())
    if match is None:
        try:
            return named_device(name, catalog.devices())
        except ValueError as error:
            raise ValueError(f"{error}, or give an architecture, as in sm_90") from None
    arch = int(match[1])
    sm_count = int(match[2] or _USUAL_SM_COUNTS.get(arch, 0))
    if not sm_count:
        raise ValueError(f"add the number of SMs to {name}, as in sm_{arch}:132, since configs depend on it")
    return Device(f"sm_{arch}:{sm_count}", arch, sm_count)
