"""Run by setuptools. It installs the line that brings TILEFIT_AUTOTUNE to programs that never import tilefit."""

from pathlib import Path

from setuptools.command.build_py import build_py

# Python runs the `import` lines of each `.pth` file in site-packages as it starts.
_LINE = (
    'import os; os.environ.get("TILEFIT_AUTOTUNE") and '
    '__import__("tilefit.tuner.autotune.startup", fromlist=["start"]).start()\n'
)


class BuildWithStartupFile(build_py):
    def run(self) -> None:
        super().run()
        # An editable wheel leaves the build folder out.
        root = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        Path(root, "tilefit.pth").write_text(_LINE)
