"""The shape of the package: who imports whom, what is public, and what an installed copy can do."""

import ast
import importlib
import json
import runpy
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {
    "db": set(),
    "kernels": {"db", "engines"},
    "tuner": {"engines", "kernels", "db"},
    "dashboards": {"db"},
    "cli": {"db", "kernels", "tuner", "dashboards"},
}
SHARED = ["core", "formats", "gemm"]
# A released name is a promise: add to these lists, and never take from them.
PUBLIC = {
    "db": "",
    "kernels": """
        add_rms_norm add_rms_norm_quant awq_dequantize awq_gemm awq_pack awq_repack bmm_fp8 concat_and_cache_kv
        concat_and_cache_mla cutlass_scaled_mm cutlass_scaled_mm_vacc dsv3_fused_a_gemm dsv3_router_gemm fp4_w4a16_gemm
        fp8_blockwise_scaled_mm fp8_scaled_mm fused_experts gptq_gemm gptq_pack gptq_shuffle grouped_fp8_blockwise_mm
        grouped_mm inductor_options int8_scaled_mm linear npu_grouped_matmul override per_token_quant_fp8_ue8m0
        per_token_quant_fp8_ue8m0_scatter qk_norm_rope qserve_pack_per_chn qserve_pack_per_group
        qserve_w4a8_per_chn_gemm qserve_w4a8_per_group_gemm record register reload rope_and_cache_kv
        sgl_per_token_group_quant_8bit sgl_per_token_group_quant_fp8 sgl_per_token_group_quant_int8
        sgl_per_token_quant_fp8 shuffle_rows silu_and_mul swiglu_quant topk_softmax
    """,
    "tuner": "bench patch_triton study tune warmup",
    "dashboards": "benchmarks coverage trials winners",
}


def imported_packages(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_packages_import_only_those_below_them(package):
    names = {name for path in (ROOT / package).rglob("*.py") for name in imported_packages(path)}
    assert {name.split(".")[1] for name in names if name.startswith("tilefit.")} <= {package, *MAY_IMPORT[package]}


def test_imports_within_a_package_are_relative():
    """Editors follow those without knowing how the folders are mapped. Alembic loads its files by path."""
    for path in (path for package in MAY_IMPORT for path in (ROOT / package).rglob("*.py")):
        package = "engines" if path.is_relative_to(ROOT / "kernels/engines") else path.relative_to(ROOT).parts[0]
        absolute = [name for name in imported_packages(path) if name.startswith(f"tilefit.{package}.")]
        assert not absolute or "migrations" in path.parts, path


@pytest.mark.parametrize("folder", [*SHARED, "grouped", "movement", "packed", "products", "quantization"])
def test_operators_share_code_only_through_core_formats_and_gemm(folder):
    below = SHARED[: SHARED.index(folder)] if folder in SHARED else SHARED
    for path in (ROOT / "kernels" / folder).rglob("*.py"):
        depth = len(path.relative_to(ROOT / "kernels").parts)
        imports = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        assert {node.module.split(".")[0] for node in imports if node.level == depth} <= set(below), path


@pytest.mark.parametrize("package", PUBLIC)
def test_public_names(package):
    module = importlib.import_module(f"tilefit.{package}")
    assert sorted(module.__all__) == PUBLIC[package].split()
    assert all(callable(getattr(module, name)) for name in module.__all__)


def test_importing_the_operators_is_light(python):
    script = """
import sys, torch, tilefit.kernels
print({"optuna", "pandas", "typer", "ray", "sqlalchemy"} & set(sys.modules), torch.cuda.is_initialized())
"""
    assert python("-c", script, TRITON_INTERPRET=None).strip() == "set() False"


def test_the_operator_reference_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "document_operators.py"))
    assert script["PAGE"].read_text() == script["page"](), "run `make docs`"


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_an_installed_copy_tunes_and_finds_its_winner(source, python, tmp_path, monkeypatch):
    checkout, site = tmp_path / "checkout", tmp_path / "site"
    for package in MAY_IMPORT:
        shutil.copytree(ROOT / package, checkout / package, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, checkout)
    offline = "--quiet", "--no-deps", "--no-build-isolation", "--no-index"
    if source == "wheel":
        python("-m", "pip", "wheel", *offline, "--wheel-dir", tmp_path, checkout)
        (requirement,) = tmp_path.glob("*.whl")
        names = zipfile.ZipFile(requirement).namelist()
        assert {name.partition("/")[0] for name in names if ".dist-info" not in name} == {"tilefit", "tilefit.pth"}
        assert "tilefit/db/shipped.sqlite" in names
        assert {f"tilefit/{package}/py.typed" for package in (*MAY_IMPORT, "engines")} <= set(names)
    else:
        for command in ("init -q", "add -A", "-c user.name=test -c user.email=test@localhost commit -qm copy"):
            subprocess.run(["git", *command.split()], cwd=checkout, check=True)
        requirement = f"git+{checkout.as_uri()}"
    python("-m", "pip", "install", *offline, "--no-compile", "--target", site, requirement)
    shutil.rmtree(checkout)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=":")

    assert python("-c", "import tilefit.db; print(tilefit.db.__file__)").startswith(str(site))
    problem = "int8_scaled_mm", "m=4", "n=64", "k=128", "--json"
    (tuned,) = json.loads(python(site / "bin" / "tilefit", "tune", *problem, "--trials", "2"))
    explained = json.loads(python(site / "bin" / "tilefit", "explain", *problem))
    assert (explained["source"], explained["config"]) == ("user", tuned["config"])
