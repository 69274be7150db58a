"""What is known of kernels under `triton.autotune`, whose modules are never imported on a stored row's word."""

from collections.abc import Iterable, Mapping

from .records import Fields, KernelFacts, Race, recency

HOW_TO_TUNE = "run its program under `tilefit run --tune`"


def is_autotuned(name: str) -> bool:
    """They are named `module.function`, and every other kernel's name is an identifier."""
    return "." in name


def autotuned_facts(name: str, problem: Fields, fingerprints: Mapping[str, str], triton: str) -> KernelFacts:
    """Every integer is a size, so the nearest key may be any distance away."""
    sizes = tuple(sorted(field for field, value in problem.items() if type(value) is int))
    return KernelFacts(name=name, batch=None, sizes=sizes, defaults={}, fingerprints=fingerprints, triton=triton)


def autotuned_kernels(races: Iterable[Race], triton: str, imported: Mapping[str, str]) -> dict[str, KernelFacts]:
    """`imported` has the fingerprints of those at hand. Another's source is taken to be that of its newest race."""
    ordered = sorted((race for race in races if race.offered), key=lambda race: recency(race.created))
    found = {}
    for name, race in {race.kernel: race for race in ordered}.items():
        winner = race.finalists[0]
        fingerprints = {winner.config.get("variant", ""): imported.get(name, winner.fingerprint)}
        found[name] = autotuned_facts(name, race.problem, fingerprints, triton)
    return found
