import torch

from calls import Call
from tilefit.kernels.core.tolerance import exact
from tilefit.kernels.packed.awq import AWQ_DEQUANTIZE, AwqProblem
from tilefit.kernels.packed.fp4 import FP4_GEMM, Fp4Problem
from tilefit.kernels.packed.gptq import GPTQ_GEMM, GptqProblem
from tilefit.kernels.packed.qserve import QSERVE_GEMM, QServeProblem
from tilefit.kernels.packed.shuffle import GPTQ_SHUFFLE, ShuffleProblem


def dequantize(draw, rows):
    qweight, scales, qzeros, _ = AWQ_DEQUANTIZE.make_args(AwqProblem(4 * rows, 72, 4), draw)
    return {"qweight": qweight, "scales": scales, "qzeros": qzeros}


def shuffle(draw, rows):
    weight, perm = GPTQ_SHUFFLE.make_args(ShuffleProblem(64, 8 * rows, bits=3, act_order=True), draw)
    return {"q_weight": weight, "q_perm": perm, "bit": 3}


def gptq(label, **fields):
    problem = GptqProblem(0, 64, 128, group=64, **fields)

    def make(draw, rows):
        args = GPTQ_GEMM.make_args(problem._replace(m=rows), draw)
        if problem.awq:
            return {"a": args.a, "qweight": args.weight, "scales": args.scales, "qzeros": args.zeros, "bias": args.bias}
        tensors = dict(zip(("a", "b_q_weight", "b_gptq_qzeros", "b_gptq_scales", "b_g_idx"), args, strict=False))
        return tensors | {"use_shuffle": problem.shuffled, "bit": problem.bits}

    op = "awq_gemm" if problem.awq else "gptq_gemm"
    return Call(op, label, make, tolerances=(GPTQ_GEMM.outputs(problem)["out"],))


def fp4(quant):
    problem = Fp4Problem(0, 40, 96, quant, bias=True)

    def make(draw, rows):
        args = FP4_GEMM.make_args(problem._replace(m=rows), draw)
        return dict(zip(("a", "weight", "weight_scale", "global_scale", "bias"), args, strict=False))

    return Call("fp4_w4a16_gemm", quant, make, tolerances=(FP4_GEMM.outputs(problem)["out"],))


def qserve(per_group, given_out):
    problem = QServeProblem(0, 64, 128, per_group)

    def make(draw, rows):
        args = QSERVE_GEMM.make_args(problem._replace(m=rows), draw)
        tensors = {name: each for name, each in args._asdict().items() if each is not None and name != "out"}
        return tensors | ({"out_feats": torch.ones_like(args.out)} if given_out else {})

    op = f"qserve_w4a8_per_{'group' if per_group else 'chn'}_gemm"
    writes = ("out_feats",) if given_out else ()
    tolerances = (QSERVE_GEMM.outputs(problem)["out"],) * (1 + given_out)
    return Call(op, "out" if given_out else "new", make, writes, tolerances)


CALLS = [
    Call("awq_dequantize", "fp16", dequantize, tolerances=(exact,)),
    Call("gptq_shuffle", "3-bit", shuffle, ("q_weight",), (exact,)),
    gptq("permuted", act_order=True),
    gptq("mapped", bits=3, shuffled=False, act_order=True),
    gptq("bf16", dtype="bf16", awq=True, bias=True),
    fp4("nvfp4"),
    qserve(per_group=False, given_out=False),
    qserve(per_group=True, given_out=True),
]
