"""Whether something else is using the GPU, which would turn timings into noise."""

import subprocess

import psutil

_BUSY_PERCENT = 10
_WAIT_S = 10


def contention(gpu: str, *, idle: bool) -> str | None:
    """What else is on the GPU with this UUID, if anything shows. Its load says so only while we are `idle`."""
    listed = _numbers(gpu, "--query-compute-apps=pid")
    ours = {process.pid for process in (psutil.Process(), *psutil.Process().children(recursive=True))}
    others = [pid for pid in listed if pid not in ours]
    # In a container the driver lists the host's process ids, so one of the strangers may be our measuring worker.
    count = len(others) - (len(others) == len(listed))
    if count > 0:
        return f"{count} other process{'es are' if count > 1 else ' is'} using this GPU"
    load = max(_numbers(gpu, "--query-gpu=utilization.gpu"), default=0) if idle else 0
    return f"something else keeps this GPU {load}% busy" if load >= _BUSY_PERCENT else None


def _numbers(gpu: str, query: str) -> list[int]:
    command = ["nvidia-smi", f"--id={gpu}", query, "--format=csv,noheader,nounits"]
    try:
        output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=_WAIT_S).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return [int(line) for line in output.splitlines() if line.strip().isdigit()]
