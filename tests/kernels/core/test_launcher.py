"""What reaches Triton's launchers, with fakes for all that needs a GPU."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch

from tilefit.kernels.core import launcher, program
from tilefit.kernels.core.binaries import Binary
from tilefit.kernels.core.device import Device
from tilefit.kernels.core.hopper import descriptor
from tilefit.kernels.core.plan import Plan

STREAM, ADDRESS = 7, 4096


class Compiled:
    function, packed_metadata = "function", (4, 1, 100)
    metadata = SimpleNamespace(
        num_warps=4,
        shared=100,
        global_scratch_size=0,
        profile_scratch_size=0,
        launch_cooperative_grid=False,
        launch_pdl=True,
        tensordesc_meta=["format"],
    )

    def __init__(self):
        def run(gridX, gridY, gridZ, stream, function, *rest):
            self.launched = gridX, gridY, gridZ, stream, function, *rest

        run.arg_annotations, run.kernel_signature = "annotations", "signature"
        self.run = run


@pytest.fixture
def launch(monkeypatch):
    """Runs a plan of one launch. Gives the launcher's arguments, and whether the program holds the plan's tensors."""

    def encode(described, tensor_map_format, *unused):
        return [(tensor_map_format, described.base.data_ptr(), *described.shape, *described.strides, described.padding)]

    compiled = Compiled()
    monkeypatch.setattr(launcher, "load", lambda binary, device_index: compiled)
    types = ("*fp16", "D"), (("constexpr", ("tensordesc",)), None), ("i32", "")
    monkeypatch.setattr(Binary, "of", lambda launch, arch: Binary(None, arch, types, (), launch.arguments))
    monkeypatch.setattr(launcher.driver, "make_tensordesc_arg", encode)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: STREAM, raising=False)

    def run(release, native, paired):
        monkeypatch.setattr(launcher, "_RELEASE", release)
        monkeypatch.setattr(launcher, "_native_launcher", lambda compiled: compiled.run if native else None)
        x, plan = torch.empty(64, 128, dtype=torch.half, device="meta"), Plan(Device("h100", 90, 132))
        function = SimpleNamespace(arg_names=["pointer", "tiles", "count"])
        plan.launch(function, (6, 3), x[1], (None, (descriptor(x[32:], 16, 64),)), 5, paired=paired)
        built, planned = program.Program(plan, [x], torch.device("cuda", 0)), weakref.ref(x)
        del x, plan
        gc.collect(1)
        built._launch([], [ADDRESS])
        return compiled.launched, planned() is not None

    return run


@pytest.mark.parametrize(("paired", "x", "metadata"), [(False, 6, (4, 1, 100)), (True, 3, (4, 2, 100))])
@pytest.mark.parametrize("release", ["3.6", "3.9"])
def test_the_native_launcher_gets_addresses_and_tensor_maps(launch, release, paired, x, metadata):
    values = [ADDRESS + 256, ("format", ADDRESS + 8192, 32, 128, 128, 1, "zero"), 32, 128, 128, 1, 5]
    rest = {
        "3.6": (None, None, metadata, None, None, None, *values),
        "3.9": (metadata, None, None, None, None, None, "annotations", "signature", values),
    }
    assert launch(release, True, paired) == ((x, 3, 1, STREAM, "function", False, True, *rest[release]), False)


def test_tritons_own_launcher_gets_descriptors(launch):
    (*head, pointer, tiles, count), _ = launch("3.99", False, True)
    assert head == [3, 3, 1, STREAM, "function", (4, 2, 100), None, None, None]
    assert (pointer, tiles.base.data_ptr(), tiles.shape, count) == (ADDRESS + 256, ADDRESS + 8192, [32, 128], 5)
