"""The knobs, heuristic and search space of kernels that pass once over rows and are bound by memory.

The knobs give a tile's size but not its shape, so that a config tuned for one row width suits the next.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

from triton import cdiv, next_power_of_2

from .device import Device
from .plan import Plan
from .spec import Args, Config, Problem, Variant

KNOBS: dict[str, tuple[Any, ...]] = {
    "block": (256, 512, 1024, 2048, 4096, 8192),  # Elements in a tile, unless one unit of the stream is larger.
    "per_thread": (8, 16, 32, 64),  # Elements that a thread holds, which sets the number of warps.
    "programs_per_sm": (0, 1, 2, 4, 8, 16, 32),
    "num_stages": (1, 3),
    "evict": ("normal", "first"),  # How soon the caches drop the rows that pass through.
}

_WARP = 32
_MAX_THREADS = 1024
_NARROWEST = 512
_THIN_BLOCK = 2048  # Smaller tiles only add programs to start, once there are more than a few rows.
_CROWDS_L2 = 8 << 20
# Stages and threads on an SM. Buffers keep loads in flight with fewer threads.
_PERSISTENT = ((1, 2048), (3, 512))


class Tile(NamedTuple):
    rows: int
    columns: int

    @property
    def size(self) -> int:
        return self.rows * self.columns


class Stream(NamedTuple):
    """What tiling needs to know of a problem."""

    rows: int
    columns: int
    element_bytes: int
    """Read for each element."""
    unit: int = 1
    """The columns that one program must hold together: a power of two."""
    scatters: bool = False
    """Whether each row and its scales go to several places. A tile then holds one row."""
    has_dead_rows: bool = False
    """Whether the buffers may hold many more than `rows` rows, for which no programs should start."""

    @property
    def crowds_l2(self) -> bool:
        return self.rows * self.columns * self.element_bytes >= _CROWDS_L2

    def tile(self, config: Config) -> Tile:
        """The widest tile that pads a row by at most a sixteenth."""
        size = max(config["block"], self.unit)
        columns = min(size, next_power_of_2(max(self.columns, self.unit)))
        if self.scatters:
            return Tile(1, columns)
        while columns > max(self.unit, _NARROWEST) and -self.columns % columns > self.columns // 16:
            columns //= 2
        return Tile(size // columns, columns)

    def threads(self, config: Config) -> int:
        return _clamp(self.tile(config).size // config["per_thread"], _WARP, _MAX_THREADS)

    def launch(
        self,
        plan: Plan,
        function: Any,
        tiles: int,
        config: Config,
        /,
        *args: Any,
        makes_room: bool = False,
        **constants: Any,
    ) -> None:
        """For a kernel that loops over its tiles, and takes `STAGES` and `EVICT`.

        Only the thin tiles of few rows make room. Thicker ones need L1 for their loads in flight.
        """
        constants["makes_room"] = makes_room and self.tile(config).size <= KNOBS["per_thread"][0] * self.threads(config)
        grid = (plan.device.programs(tiles, config["programs_per_sm"]),)
        constants |= {"STAGES": config["num_stages"], "EVICT": "evict_first" if config["evict"] == "first" else ""}
        plan.launch(function, grid, *args, **constants, num_warps=self.threads(config) // _WARP)


def streaming_variant(
    name: str,
    plan: Callable[[Plan, Problem, Args, Config], None],
    stream_of: Callable[[Problem], Stream],
    *,
    takes: Callable[[Problem], bool] = lambda problem: True,
    suits: Callable[[Problem, Device], bool] = lambda problem, device: True,
    searches: Callable[[Problem], bool] = lambda problem: True,
) -> Variant:
    """A variant that can run what it `takes`, is the guess for what it `suits` and is tuned for what it `searches`."""

    def worth_trying(problem: Problem, device: Device) -> list[Config]:
        return _worth_trying(stream_of(problem), device) if searches(problem) else []

    return Variant(
        name=name,
        knobs=KNOBS,
        plan=plan,
        heuristic=lambda problem, device: (
            _heuristic(stream_of(problem), device) if takes(problem) and suits(problem, device) else None
        ),
        valid=lambda problem, config, device: takes(problem) and _valid(stream_of(problem), config, device),
        promising=lambda problem, config, device: {key: config[key] for key in KNOBS} in worth_trying(problem, device),
        shortlist=lambda problem, device: {
            knob: [value for value in values if any(each[knob] == value for each in worth_trying(problem, device))]
            for knob, values in KNOBS.items()
        },
    )


def _heuristic(stream: Stream, device: Device) -> Config:
    """Few rows are bound by latency, so they spread thinly. Many need about 64 bytes in flight for each thread."""
    share = stream.rows * stream.columns // device.sm_count
    deepest = 16 if stream.element_bytes > 2 or stream.scatters else 32
    per_thread = 8 if share <= 4096 else 16 if share <= 8192 else deepest
    most = 128 * per_thread if stream.scatters else max(_THIN_BLOCK, 128 * per_thread)
    block = 256 if share <= 256 else 1024 if share <= 512 else most
    config = {
        "block": _least_block(stream, stream.unit if stream.unit > _NARROWEST else block),
        "per_thread": _clamp(stream.unit // 512, per_thread, KNOBS["per_thread"][-1]),
        "programs_per_sm": 0,
        "num_stages": 1,
        # Scattered scales fill their cache lines slowly, so the rows should not push them out.
        "evict": "first" if stream.scatters and stream.crowds_l2 else "normal",
    }
    if stream.has_dead_rows:
        config["programs_per_sm"] = _MAX_THREADS // stream.threads(config)
    return config


def _least_block(stream: Stream, block: int) -> int:
    """The smallest of the blocks that give the same tile."""
    tile = stream.tile({"block": block})
    return next(each for each in KNOBS["block"] if stream.tile({"block": each}) == tile)


def _valid(stream: Stream, config: Config, device: Device) -> bool:
    if stream.has_dead_rows and not config["programs_per_sm"]:
        return False
    buffers = config["num_stages"] * stream.tile(config).size * stream.element_bytes
    return config["num_stages"] == 1 or buffers <= device.shared_memory


@lru_cache(256)
def _worth_trying(stream: Stream, device: Device) -> list[Config]:
    """The guess, its neighbouring tiles, and the guess with another cache hint or a persistent loop."""
    guess = _heuristic(stream, device)
    # Few rows stay spread thinly: a large tile is tried only if every SM still gets one.
    largest = max(_THIN_BLOCK, stream.tile(guess).size, stream.rows * stream.columns // device.sm_count)
    configs = [guess, *(each for each in _neighbours(stream, guess) if stream.tile(each).size <= largest)]
    if stream.crowds_l2:
        configs += [guess | {"evict": evict} for evict in KNOBS["evict"]]
    tile = stream.tile(guess)
    tiles = cdiv(stream.rows, tile.rows) * cdiv(stream.columns, tile.columns)
    for stages, resident in _PERSISTENT:
        programs = resident // stream.threads(guess)
        if programs in KNOBS["programs_per_sm"][1:] and tiles >= 2 * programs * device.sm_count:
            configs.append(guess | {"programs_per_sm": programs, "num_stages": stages})
    return configs


def _neighbours(stream: Stream, guess: Config) -> Iterator[Config]:
    for block, per_thread in product(KNOBS["block"], KNOBS["per_thread"]):
        config = guess | {"block": block, "per_thread": per_thread}
        size, threads = stream.tile(config).size, stream.threads(config)
        if (
            _within_double(per_thread, guess["per_thread"])
            and _within_double(size, stream.tile(guess).size)
            and _within_double(threads, stream.threads(guess))
            and threads * per_thread == size
            and block == _least_block(stream, block)
        ):
            yield config | {"programs_per_sm": _MAX_THREADS // threads if stream.has_dead_rows else 0}


def _within_double(value: int, centre: int) -> bool:
    return centre <= 2 * value <= 4 * centre


def _clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))
