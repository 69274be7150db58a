"""A problem's random inputs, in enough copies that no launch finds them in L2."""

import torch

from tilefit.db.records import Cost
from tilefit.kernels.core.draw import Draw
from tilefit.kernels.core.spec import Args, Kernel, Problem
from tilefit.kernels.core.verify import Expectation

_ROTATED_BYTES = 160 << 20  # Over three times an H100's L2.
_MAX_COPIES = 48
_FLUSHES_ITSELF_BYTES = 1 << 30
_MEMORY_SHARE_OF_COPIES = 1 / 8


def _storages(args: Args) -> dict[int, torch.UntypedStorage]:
    storages = (value.untyped_storage() for value in args if isinstance(value, torch.Tensor))
    return {storage._cdata: storage for storage in storages}


def size_of(args: Args) -> int:
    """In bytes. It can be far more than a launch moves, as with experts that get no rows."""
    return sum(storage.nbytes() for storage in _storages(args).values())


def copy_count(cost: Cost, size: int, device_memory: int) -> int:
    if cost.bytes >= _FLUSHES_ITSELF_BYTES:
        return 1
    wanted = min(max(-(-_ROTATED_BYTES // max(cost.bytes, 1)), 2), _MAX_COPIES)
    return min(wanted, 1 + int(device_memory * _MEMORY_SHARE_OF_COPIES) // max(size, 1))


def _copy_of(args: Args) -> Args:
    """Keeps strides, offsets and aliasing, so that one plan serves every copy."""
    clones = {key: storage.clone() for key, storage in _storages(args).items()}

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        storage = clones[tensor.untyped_storage()._cdata]
        return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    return args._make(moved(value) if isinstance(value, torch.Tensor) else value for value in args)


class Inputs:
    """Launches are checked on `copies[0]` and timed on all of them."""

    def __init__(self, kernel: Kernel, problem: Problem, device: torch.device, device_memory: int) -> None:
        self.kernel = kernel
        self.problem = problem
        self.cost = kernel.cost(problem)
        self.used = False
        args = kernel.make_args(problem, Draw(device))
        self.expectation = Expectation(kernel, problem, args)
        count = copy_count(self.cost, size_of(args), device_memory)
        self.copies = [args, *(_copy_of(args) for _ in range(count - 1))]
