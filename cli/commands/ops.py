"""`tilefit ops`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from tilefit.db.records import words

from ..options import AsJson, Imports
from ..output import print_json, print_table, print_text

if TYPE_CHECKING:
    from tilefit.kernels.core.registry import Target


def ops(
    op: Annotated[str | None, typer.Argument(metavar="OP", help="Show this operator in full.")] = None,
    imports: Imports = None,
    as_json: AsJson = False,
) -> None:
    """List the operators with their problem keys and knobs."""
    from tilefit.kernels.core.registry import KERNELS, OPERATORS, find
    from tilefit.kernels.custom import load_user_kernels

    load_user_kernels(imports)
    names = [op] if op else sorted({*OPERATORS, *(name for name, kernel in KERNELS.items() if not kernel.operators)})
    described = [_describe(find(name)) for name in names]
    if as_json:
        print_json(described)
    elif op:
        _print_one(described[0])
    else:
        for each in described:
            print_text(f"{each['op']} {_keys(each)}")
            print_text(each["summary"], indent="    ")
            print_text(f"Knobs: {' '.join(_knob_names(each))}", indent="    ")


def _describe(target: "Target") -> dict[str, Any]:
    from tilefit.tuner.workloads.jobs import usual

    kernel = target.kernel
    keys = [key for key in kernel.problem._fields if key not in target.fixed]
    kinds = dict.fromkeys(kernel.sizes, "size") | dict.fromkeys(kernel.incidental, "shares races")
    return {
        "op": target.op,
        "kernel": kernel.name,
        "summary": kernel.summary,
        "keys": {
            key: {
                "kind": "batch size" if key == kernel.batch else kinds.get(key, "exact"),
                "default": kernel.problem._field_defaults.get(key),
                "choices": list(kernel.choices.get(key, ())),
            }
            for key in keys
        },
        "variants": {
            variant.name: {
                "knobs": {knob: list(values) for knob, values in variant.knobs.items()},
                "architectures": variant.architectures and list(variant.architectures),
            }
            for variant in kernel.variants
        },
        "peers": list(kernel.peers),
        "usual": [{key: getattr(job.problem, key) for key in keys} for job in usual(target)],
    }


def _keys(described: dict[str, Any]) -> str:
    return " ".join(
        key if each["default"] is None else f"[{words({key: each['default']})}]"
        for key, each in described["keys"].items()
    )


def _knob_names(described: dict[str, Any]) -> list[str]:
    return list(dict.fromkeys(knob for variant in described["variants"].values() for knob in variant["knobs"]))


def _listed(values: list[Any]) -> str | None:
    return ", ".join(str(value).lower() if isinstance(value, bool) else str(value) for value in values) or None


def _print_one(described: dict[str, Any]) -> None:
    print_text(f"{described['op']}: {described['summary']} (kernel {described['kernel']})")
    print()
    keys = (
        (
            key,
            each["kind"],
            "required" if each["default"] is None else _listed([each["default"]]),
            _listed(each["choices"]),
        )
        for key, each in described["keys"].items()
    )
    print_table(("key", "kind", "default", "values"), keys)
    for name, variant in described["variants"].items():
        where = _listed([f"sm_{arch}" for arch in variant["architectures"] or ()]) or "portable"
        print(f"\nvariant={name} ({where})")
        print_table(("knob", "values"), ((knob, _listed(values)) for knob, values in variant["knobs"].items()))
    if described["peers"]:
        print(f"\nPeers: {'; '.join(described['peers'])}")
    if described["usual"]:
        print(f"\nFor example:\ntilefit tune {described['op']} {words(described['usual'][0])}")
