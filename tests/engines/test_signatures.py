import abc

import pytest
import torch

from tilefit.engines.signatures import HookMoved, around, check_overrides, check_takes


def theirs(x, scale=2, bias=None, *, gated=True):
    return "theirs"


def ours(scale, x):
    return NotImplemented if x < 0 else (x, scale)


@pytest.mark.parametrize(
    ("args", "kwargs", "result"),
    [
        ((1,), {}, (1, 2)),
        ((1, 3, None), {"gated": True}, (1, 3)),
        ((), {"scale": 3, "x": 1}, (1, 3)),
        ((-1,), {}, "theirs"),
        ((1, 3, 0.5), {}, "theirs"),
        ((1,), {"gated": False}, "theirs"),
    ],
)
def test_a_call_is_ours_only_if_we_understand_all_that_it_sets(args, kwargs, result):
    assert around(theirs, ours)(theirs, *args, **kwargs) == result


@pytest.mark.parametrize(("args", "kwargs"), [((), {}), ((1,), {"typo": 1}), ((1, 2, None, True, 5), {})])
def test_a_malformed_call_gets_the_engines_own_error(args, kwargs):
    with pytest.raises(TypeError, match="theirs"):
        around(theirs, ours)(theirs, *args, **kwargs)


@pytest.mark.parametrize(
    ("moved", "message"),
    [
        (lambda input, scale: None, "no longer takes x"),
        (lambda x, scale, layout: None, "now needs layout"),
        (lambda x, scale, **options: None, "now needs options"),
    ],
)
def test_a_function_that_has_moved_is_refused(moved, message):
    with pytest.raises(HookMoved, match=message):
        around(moved, ours)


def overriding(**members):
    class Ours(abc.ABCMeta("Base", (), members)):
        @classmethod
        def supports(cls, config):
            pass

    return Ours


def test_a_class_must_override_what_its_base_still_has():
    same = classmethod(lambda cls, config: None)
    check_overrides(overriding(supports=same))
    with pytest.raises(HookMoved, match="Base no longer has supports"):
        check_overrides(overriding())
    with pytest.raises(HookMoved, match=r"Base\.supports now takes config, layer"):
        check_overrides(overriding(supports=classmethod(lambda cls, config, layer: None)))
    with pytest.raises(HookMoved, match="Base now needs prepare"):
        check_overrides(overriding(supports=same, prepare=abc.abstractmethod(lambda self: None)))


def test_an_operator_must_keep_its_parameters_in_order():
    check_takes(torch.ops.aten.mm.default, "self mat2")
    with pytest.raises(HookMoved, match="aten::mm now takes self, mat2"):
        check_takes(torch.ops.aten.mm.default, "mat2 self")
