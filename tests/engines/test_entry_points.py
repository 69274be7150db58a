"""The plugins where no engine is installed, which to them looks like one whose hooks have all moved."""

import re
import tomllib
from pathlib import Path

import pytest

from tilefit.engines import DEFAULT_FAMILIES, FAMILIES, requested_families

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
GROUPS = {"sglang": "sglang.srt.plugins", "vllm": "vllm.general_plugins"}
TARGETS = {engine: PROJECT["entry-points"][group]["tilefit"] for engine, group in GROUPS.items()}


@pytest.mark.parametrize(
    ("value", "families"),
    [
        ("", ()),
        ("0", ()),
        (" Off ", ()),
        ("1", DEFAULT_FAMILIES),
        ("TRUE", DEFAULT_FAMILIES),
        ("packed_experts,1", tuple(each for each in FAMILIES if each in (*DEFAULT_FAMILIES, "packed_experts"))),
        ("fp4", ("fp4",)),
        ("grouped", ("grouped",)),
        ("Packed, products,", ("products", "packed")),
        ("packed products", ("products", "packed")),
    ],
)
def test_the_variable_selects_families(monkeypatch, value, families):
    monkeypatch.setenv("TILEFIT_ENABLE", value)
    assert requested_families() == families


def test_the_manual_has_a_row_for_every_family():
    manual = (Path(__file__).parents[2] / "docs" / "engines.md").read_text()
    assert [family for family in FAMILIES if f"\n| `{family}` |" not in manual] == []


def run_plugins(python, *engines, enable):
    script = f"""
import pkgutil, sys
sys.stderr = sys.stdout
sys.modules["sglang"] = sys.modules["vllm"] = None
for target in {[TARGETS[engine] for engine in engines]}:
    pkgutil.resolve_name(target)()
print(sorted(name for name in sys.modules if name.startswith(("tilefit.", "torch", "triton", "numpy"))))
"""
    return python("-c", script, TILEFIT_ENABLE=enable).splitlines()


@pytest.mark.parametrize("enable", [None, "0"])
def test_plugins_are_silent_and_light_unless_enabled(python, enable):
    assert run_plugins(python, *TARGETS, enable=enable) == ["['tilefit.engines']"]


def test_a_misspelt_family_costs_a_warning_that_lists_them(python):
    warning, modules = run_plugins(python, "vllm", enable="products,gruoped")
    assert warning.startswith("WARNING") and "vLLM runs on its own kernels" in warning
    assert f"{', '.join(FAMILIES)}, but has gruoped" in warning
    assert modules == "['tilefit.engines']"


@pytest.mark.parametrize("engine", TARGETS)
def test_an_engine_without_the_hooks_costs_one_warning(python, engine):
    warning, _ = run_plugins(python, engine, enable="1")
    assert warning.startswith("WARNING") and f"{engine} runs on its own kernels" in warning.lower()


@pytest.mark.parametrize("engine", TARGETS)
def test_the_script_and_the_docs_name_the_tested_release(engine):
    root = Path(__file__).parents[2]
    adapter = (root / "kernels" / "engines" / f"{engine}/plugin.py").read_text()
    release = re.search(r'TESTED_RELEASE = "(.+)"', adapter)[1]
    assert f"[{engine}]={release}" in (root / "tests" / "engines" / "run").read_text()
    assert release in (root / "docs" / "engines.md").read_text()
