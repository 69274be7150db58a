"""Stand-ins for an engine's kernels, as peers of the doubler in `toys`. A problem's `note` lists those that apply."""

import os
from dataclasses import replace

import torch

from tilefit.kernels.core.tolerance import exact
from tilefit.tuner.engines.peers.spec import Engine, Peer


def peer(name, bind, **fields):
    return Peer(
        name=name,
        kernel="doubler",
        applies=lambda problem: name in problem.note.split(),
        bind=bind,
        tolerances=lambda problem: {"out": exact},
        **fields,
    )


def log(event):
    with open(os.environ["TOY_ENGINE_LOG"], "a") as file:
        print(event, file=file)


def repack(problem, args):
    log("repacked")
    return {"columns": args.x.T.contiguous()}


def transposed(problem, args, packed):
    log(packed["columns"].data_ptr())
    return lambda: (packed["columns"] * 2).T


def cached(problem, args, packed):
    """Right, but only from work that was done before the call."""
    doubled = args.x * 2
    return lambda: doubled


def asserts(problem, args, packed):
    assert problem.m > 100


def dies(problem, args, packed):
    log("died")
    return os.abort


ENGINE = Engine(
    start=lambda: "1.2.3",
    peers=(
        peer("repacks", transposed, repack=repack),
        peer("positive", lambda problem, args, packed: lambda: args.x.abs() * 2),
        peer("triples", lambda problem, args, packed: lambda: args.x * 3),
        peer("narrow", lambda problem, args, packed: lambda: (args.x * 2).to(torch.float16)),
        peer("cached", cached),
        peer("asserts", asserts),
        peer("dies", dies),
    ),
    restrictions={"doubler": lambda problem, args: args.x.abs_()},
    needs_gpu=False,
)
BROKEN = replace(ENGINE, start=lambda: __import__("its_extension"))
FOR_GPUS = replace(ENGINE, needs_gpu=True)
