"""Draws the README's picture, docs/dashboard.png, from the shipped results. It needs `chromium` on PATH.

Any arguments go to `tilefit report`, as in `--device h100`.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

PICTURE = Path(__file__).parents[1] / "docs" / "dashboard.png"
WIDTH, MARGIN = 1280, 12


def main() -> None:
    chromium = shutil.which("chromium") or sys.exit("error: there is no chromium on PATH")
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        report = Path(folder, "report.html")
        command = [sys.executable, "-P", "-m", "tilefit.cli", "report", "--out", str(report), *sys.argv[1:]]
        subprocess.run(command, env=os.environ | {"TILEFIT_DB": str(Path(folder, "none.sqlite"))}, check=True)
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])
        page = browser.new_page(viewport={"width": WIDTH, "height": 800})
        page.goto(report.as_uri())
        page.wait_for_selector(".chart:not(.js-plotly-plot)", state="detached")
        bottom = page.locator("section:has(.point)").evaluate("card => card.getBoundingClientRect().bottom")
        page.screenshot(path=PICTURE, full_page=True, clip={"x": 0, "y": 0, "width": WIDTH, "height": bottom + MARGIN})
    print(f"Wrote {PICTURE}, {PICTURE.stat().st_size // 1000} KB.")


if __name__ == "__main__":
    main()
