"""A stand-in for the worker that holds vLLM. TOY_VLLM lists its quirks, and it leaves notes in TOY_VLLM_FOLDER."""

import json
import os
import random
import subprocess
import time
from pathlib import Path

import torch

from tilefit.kernels.core.device import Device
from tilefit.tuner.engines.model_bench.in_vllm import Sample, Started
from tilefit.tuner.measure.measurer import Host
from tilefit.tuner.workers.handler import Handler

US_A_TOKEN = {"stock": 12.0, "humming": 11.0, "tilefit": 10.0}


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


class Worker(Handler):
    def start(self, model, folder, batches, environment, options, log, seconds):
        self.announce(None, seconds)
        self.arm = options.get("linear_backend", "stock" if environment["TILEFIT_ENABLE"] == "0" else "tilefit")
        self.quirks = {each.removeprefix(f"{self.arm}:") for each in os.environ.get("TOY_VLLM", "").split()}
        self.notes = Path(os.environ["TOY_VLLM_FOLDER"])
        self.profiled = False
        pids = [os.getpid(), subprocess.Popen(["sleep", "600"]).pid]
        config = json.loads((folder / "config.json").read_text())
        (self.notes / f"{self.arm}.part").write_text(json.dumps({"pids": pids, "config": config, "env": environment}))
        (self.notes / f"{self.arm}.part").rename(self.notes / f"{self.arm}.json")
        log.write_text("WARNING tilefit (pid 1): the kernels are locked\n" if "warns" in self.quirks else "")
        if "huge" in self.quirks:
            raise torch.OutOfMemoryError("CUDA out of memory")
        if "hangs" in self.quirks:
            time.sleep(600)
        host = Host(Device("toy", 90, 132), 0, {"triton": "3.8.0", "vllm": "1.2.3"}, frozenset())
        operators = {"concat_and_cache_kv"} if "only_heads" in self.quirks else {"concat_and_cache_kv", "awq_gemm"}
        return Started(host, frozenset(operators if self.arm == "tilefit" and "idle" not in self.quirks else ()))

    def logprobs(self, batch):
        running = [is_running(json.loads(note.read_text())["pids"][0]) for note in self.notes.glob("*.json")]
        if "large" in self.quirks and sum(running) > 1:
            raise torch.OutOfMemoryError("CUDA out of memory")
        draw = random.Random(self.arm if "wrong" in self.quirks else 0)
        return [float("nan") if "nan" in self.quirks else draw.gauss(-10, 1) for _ in range(100)]

    def sample(self, batch):
        assert not self.profiled
        if "dies" in self.quirks:
            os.abort()
        us = US_A_TOKEN[self.arm] * batch.tokens
        return Sample(us + 1000, us if batch.phase == "decode" else None)

    def profile(self, batch):
        self.profiled = True
        us = US_A_TOKEN[self.arm] * batch.tokens * (1.5 if batch.phase == "decode" else 1)
        return {"gemm": us * 0.75, "flash_fwd": us * 0.25}
