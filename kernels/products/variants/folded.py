"""The folded Gluon product's knobs, search space and heuristic."""

from typing import ClassVar

from tilefit.kernels.core.device import Device
from tilefit.kernels.core.spec import Config
from tilefit.kernels.products.hopper.folded import folded_product_kernel, plan_folded
from tilefit.kernels.products.hopper.ring import STEP_BYTES
from tilefit.kernels.products.operands import Shape
from tilefit.kernels.products.variants.hopper import Hopper
from tilefit.kernels.products.variants.schedule import ADMITS, Shortlist


class Folded:
    name = "folded"
    sources = (folded_product_kernel,)
    plan = staticmethod(plan_folded)
    knobs: ClassVar[Shortlist] = {"BLOCK_N": (16, 32), "prefetch_mb": (0, 4, 6, 8), "admit": ADMITS}

    @staticmethod
    def valid(shape: Shape, config: Config, device: Device) -> bool:
        block_n = config["BLOCK_N"]
        return (
            Hopper.takes(shape)
            and shape.m <= block_n
            and shape.k * shape.dtype.itemsize % STEP_BYTES.value == 0
            and not (shape.promotes(64 // block_n) and not shape.segment)
        )

    @staticmethod
    def shortlist(shape: Shape, device: Device) -> Shortlist:
        return {}

    @staticmethod
    def promising(shape: Shape, config: Config, device: Device) -> bool:
        return config["prefetch_mb"] > 0 if config["admit"] == "late" else config["prefetch_mb"] <= 4

    @classmethod
    def heuristic(cls, shape: Shape, device: Device) -> Config | None:
        return None
