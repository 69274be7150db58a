import pytest
from hypothesis import given
from hypothesis import strategies as st

from tilefit.db.records import words
from tilefit.kernels.core.registry import OPERATORS
from tilefit.tuner.workloads import parse_words, select


def problems(line, **selectors):
    op, *rest = line.split()
    return [job.problem for job in select(op, parse_words(rest), **selectors)]


def test_lists_are_crossed_and_omitted_keys_take_defaults():
    found = problems("int8_scaled_mm m=1,16,1 n=64,128 k=32")
    assert [tuple(each) for each in found] == [(m, n, 32, "int8", "bf16", False) for m in (1, 16) for n in (64, 128)]


@pytest.mark.parametrize(
    "line",
    [
        "fp8_scaled_mm M=1,2 N=64 K=32 Out=FP16 bias=True",
        "fp8_scaled_mm m=1, 2 n = 64 k=32, out=torch.float16 bias=yes dtype=fp8",
    ],
)
def test_other_spellings(line):
    assert problems(line) == problems("fp8_scaled_mm m=1,2 n=64 k=32 out=fp16 bias=true")


def test_python_values():
    jobs = select("fp8_scaled_mm", {"m": range(1, 3), "n": [64], "k": 32, "bias": True})
    assert [job.problem for job in jobs] == problems("fp8_scaled_mm m=1,2 n=64 k=32 bias=true")


@pytest.mark.parametrize("op", [op for op, target in OPERATORS.items() if target.kernel.usual])
def test_usual_problems_can_be_typed_back(op):
    for job in select(op):
        assert problems(str(job)) == [job.problem]


def test_batch_sizes_replace_the_usual_ones():
    found = problems("dsv3_router_gemm", batch_sizes="3,5")
    assert {each.m for each in found} == {3, 5}
    assert {each[1:] for each in found} == {each[1:] for each in problems("dsv3_router_gemm")}
    assert [each.m for each in problems("dsv3_router_gemm n=8 k=8", batch_sizes=[3, 5])] == [3, 5]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fp8_scaled_m m=1", "did you mean fp8_scaled_mm"),
        ("m=1", "name the operator"),
        ("fp8_scaled_mm m=1", "needs n, k, as in"),
        ("fp8_scaled_mm m=1 n=8 k=8 q=1", "no key 'q'; its keys are m, n, k, out, bias"),
        ("fp8_scaled_mm m=1 n=8 8", "expected key=value"),
        ("fp8_scaled_mm m= n=8 k=8", "m has no value"),
        ("fp8_scaled_mm m=1 M=2 n=8 k=8", "m is given twice"),
        ("fp8_scaled_mm m=1.5 n=8 k=8", "m must be a whole number"),
        ("fp8_scaled_mm m=1 n=4,096 k=8", "commas separate values"),
        ("fp8_scaled_mm m=0 n=8 k=8", "m must be at least 1"),
        ("fp8_scaled_mm m=1 n=8 k=99999999999", "limit of 2,147,483,647"),
        ("fp8_scaled_mm m=1 n=8 k=8 out=fp64", "out must be one of bf16, fp16"),
        ("fp8_scaled_mm m=1 n=8 k=8 bias=maybe", "bias must be true or false"),
        ("fp8_scaled_mm m=1 n=8 k=8 dtype=int8", "always has dtype=fp8"),
        ("bmm_fp8 m=1 n=8 k=8 a=e5m2 b=e5m2", "must not both be e5m2"),
    ],
)
def test_bad_words_name_the_cause(line, message):
    with pytest.raises(ValueError, match=message):
        problems(line)


@pytest.mark.parametrize(
    ("selectors", "message"),
    [
        ({}, "name an operator"),
        ({"op": "bmm_fp8", "tp": 8}, "need a --model"),
        ({"model": "deepseek-v3", "workload": "a.csv"}, "not both"),
        ({"op": "bmm_fp8", "fields": {"m": 1}, "model": "deepseek-v3"}, "do not go with --model"),
        ({"op": "bmm_fp8", "batch_sizes": "1,0"}, "--batch-sizes must be at least 1"),
        (
            {"op": "bmm_fp8", "fields": dict.fromkeys("mnk", range(1, 101))},
            "1,000,000 problems, above the limit of 10,000",
        ),
        ({"model": "deepseek-v3", "batch_sizes": range(1, 10**9)}, "limit of 10,000"),
        ({"model": "deepseek-v3", "batch_sizes": range(1, 5000)}, "limit of 10,000"),
    ],
)
def test_bad_selections(selectors, message):
    with pytest.raises(ValueError, match=message):
        select(**selectors)


@given(st.fixed_dictionaries({key: st.text("0123456789,.-e ", max_size=5) for key in "mnk"}))
def test_any_text_gives_positive_sizes_or_a_message(fields):
    try:
        found = problems(f"fp8_scaled_mm {words(fields)}")
    except ValueError as error:
        assert str(error)
    else:
        assert found and all(type(size) is int and size > 0 for each in found for size in each[:3])
