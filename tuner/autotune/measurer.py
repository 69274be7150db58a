"""The measuring worker of a running program."""

import triton

from ..measure.measurer import Measurer


class ProgramMeasurer(Measurer):
    def warm_up(self) -> None:
        """Without cuBLAS: there is no reference to compute, and the program waits for the time and the memory."""
        if self._on_gpu:
            self._timer.wait()
            triton.runtime.driver.active.get_current_device()
