import os
import shutil
from pathlib import Path

import pytest
import reported

from tilefit.dashboards.report import Report


@pytest.fixture(scope="session")
def sample(tmp_path_factory):
    return reported.fill(tmp_path_factory.mktemp("sample") / "sample.sqlite")


@pytest.fixture(scope="module")
def window():
    """Tests share it, since opening one takes Chromium seconds."""
    from browsing import sync_api

    chromium = shutil.which("chromium")
    if chromium is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on PATH")
    with sync_api.sync_playwright() as playwright:
        options = ["--disable-background-networking", "--disable-gpu"]
        browser = playwright.chromium.launch(executable_path=chromium, args=options)
        context = browser.new_context(viewport={"width": 1280, "height": 800}, offline=True)
        context.new_page()  # The window would close with its last tab.
        yield context


@pytest.fixture
def without_charts(monkeypatch):
    """Starting Plotly takes most of a page's time, so tests that read no chart leave it out."""
    script = "Plotly = { newPlot: (holder) => holder.classList.add('js-plotly-plot'), purge() {} }"
    monkeypatch.setattr("tilefit.dashboards.page.get_plotlyjs", lambda: script)
    return script


@pytest.fixture
def show(window, tmp_path):
    """Opens a dashboard, or a database's. The test fails on a console error, a dialog or any other request."""
    page = window.new_page()
    page.set_default_timeout(120_000)
    troubles, opened = [], set()
    page.on("console", lambda message: message.type == "error" and troubles.append(message.text))
    page.on("pageerror", lambda error: troubles.append(error.stack))
    page.on("dialog", lambda dialog: (troubles.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: request.url.partition("#")[0] in opened or troubles.append(request.url))

    def open_page(source, address=""):
        path = Path(source)
        if path.suffix != ".html":
            path = tmp_path / "report.html"
            path.write_text(Report(reported.read(source)).html(), encoding="utf-8")
        opened.add(path.as_uri())
        page.goto(path.as_uri() + address)
        return page

    yield open_page
    page.close()
    assert troubles == []
