import pytest
from hypothesis import given
from hypothesis import strategies as st

from tilefit.kernels.core.device import Device
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.program import plan_config
from tilefit.kernels.core.registry import find
from tilefit.kernels.core.streaming import KNOBS, Stream

H100 = Device("h100", 90, 132)


def programs(op, rows, **fields):
    """The programs that each config of a search starts for 16 live rows, in buffers made for `rows`."""
    kernel = find(op).kernel
    problem = kernel.problem(m=16, **fields)
    args = kernel.make_args(problem._replace(m=rows), Draw("meta"))
    return [
        plan_config(kernel, problem, args, config, H100).launches[0].grid[0] for config in kernel.space(problem, H100)
    ]


@given(columns=st.integers(1, 60000), unit=st.sampled_from([1, 128, 16384]), block=st.sampled_from(KNOBS["block"]))
def test_tiles_hold_whole_units_and_waste_little(columns, unit, block):
    tile = Stream(1, columns, 2, unit).tile({"block": block})
    assert tile.size == max(block, unit) and tile.columns % unit == 0
    assert tile.columns <= max(unit, 512) or -columns % tile.columns <= columns / 16


@pytest.mark.parametrize("op", ["sgl_per_token_group_quant_8bit", "per_token_quant_fp8_ue8m0_scatter", "shuffle_rows"])
def test_few_rows_spread_over_many_programs(op):
    assert min(programs(op, 16, k=7168)) >= 56


@pytest.mark.parametrize(
    ("op", "fields"), [("swiglu_quant", {}), ("sgl_per_token_group_quant_8bit", {"masked": True, "experts": 32})]
)
def test_dead_rows_start_no_more_programs(op, fields):
    assert programs(op, 10**5, k=2048, **fields) == programs(op, 10**6, k=2048, **fields)
