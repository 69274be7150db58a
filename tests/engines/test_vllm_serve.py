"""`vllm serve` as users start it, with its own processes, compiler and CUDA graphs. It needs vLLM and a GPU."""

import contextlib
import importlib.util
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer, models

from tilefit.tuner.engines import OFFLINE
from tilefit.tuner.engines.model_bench.config import prepare_model
from tilefit.tuner.workloads import select

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM"),
]
LENGTHS = [1, 2, 7, 33, 100, 257, 600, 1025, 3000] * 8
GENERATED = 12


def write_model(folder):
    """Two layers of Qwen3-8B in blockwise fp8, without weights. Gives the vocabulary's size."""
    model = prepare_model("qwen3-8b", 2, "fp8-block")
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(model.config))
    words = {f"w{number}": number for number in range(model.vocabulary)}
    Tokenizer(models.WordLevel(words, "w0")).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    return model.vocabulary


@contextlib.contextmanager
def served(folder, variables):
    """Gives a function that completes a prompt of token ids."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(folder), "--load-format", "dummy"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--max-model-len", "4096"]
    command += ["--kv-cache-memory-bytes", str(1 << 30), "--gpu-memory-utilization", "0.05"]  # Tests share the card.
    server = subprocess.Popen(command, env=os.environ | OFFLINE | variables, start_new_session=True)

    def complete(prompt):
        body = json.dumps({"prompt": prompt, "max_tokens": GENERATED, "ignore_eos": True}).encode()
        url = f"http://127.0.0.1:{port}/v1/completions"
        with urllib.request.urlopen(urllib.request.Request(url, body, {"Content-Type": "application/json"})) as reply:
            return json.load(reply)

    try:
        while not is_listening(port):
            assert server.poll() is None, "the server ended while it started"
            time.sleep(1)
        yield complete
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def binaries_in(folder):
    return {path.stem for path in folder.rglob("*.cubin")}


def shapes_of(jobs):
    return {(job.op, job.problem._replace(m=0)) for job in jobs}


def test_a_warmed_server_compiles_nothing_of_ours_and_launches_what_was_listed(python, tmp_path):
    model, warmed, caches, recording = (tmp_path / name for name in ("model", "warmed", "caches", "traffic.jsonl"))
    vocabulary = write_model(model)
    python("-m", "tilefit.cli", "warmup", "--model", model, "--engine", "vllm", "--out", warmed)

    variables = {"TILEFIT_ENABLE": "1", "TILEFIT_CACHE": str(warmed), "TILEFIT_RECORD": str(recording)}
    variables |= dict.fromkeys(["TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT"], str(caches))
    variables["VLLM_USE_FLASHINFER_SAMPLER"] = "0"  # It would compile for minutes.
    draw = random.Random(0)
    prompts = [draw.choices(range(vocabulary), k=length) for length in draw.sample(LENGTHS, len(LENGTHS))]
    with served(model, variables) as complete, ThreadPoolExecutor(16) as clients:
        usage = [reply["usage"] for reply in clients.map(complete, prompts)]

    assert [(each["prompt_tokens"], each["completion_tokens"]) for each in usage] == [
        (len(prompt), GENERATED) for prompt in prompts
    ]
    assert binaries_in(caches) and binaries_in(warmed) and not binaries_in(caches) & binaries_in(warmed)
    assert not [name for name in binaries_in(caches) if "tilefit" in name]
    assert shapes_of(select(workload=recording)) == shapes_of(select(model=model, engine="vllm"))
