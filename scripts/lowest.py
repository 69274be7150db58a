"""Prints the oldest release of each dependency that pyproject.toml allows, torch and Triton apart, for pip."""

import tomllib
from pathlib import Path

project = tomllib.loads(Path(__file__).parents[1].joinpath("pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
for requirement in (*project["dependencies"], *extras["postgres"], *extras["ray"]):
    if not requirement.startswith(("torch>", "triton>")):
        print(requirement.replace(">=", "=="))
