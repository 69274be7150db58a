"""Drives the dashboard in headless Chromium. Importing this skips a test module where Playwright is missing."""

import os

import pytest

if os.environ.get("CI"):
    from playwright import sync_api
else:
    sync_api = pytest.importorskip("playwright.sync_api")
expect = sync_api.expect
expect.set_options(timeout=60_000)

QUESTIONS = ["models", "gains", "limits", "coverage", "search", "changes"]


def tab(page, question):
    return page.locator(f"nav a[href^='#{question}']")


def ask(page, question):
    """Opens a view, checks that it is whole, and returns its first answer."""
    tab(page, question).click()
    expect(tab(page, question)).to_have_attribute("aria-current", "page")
    expect(page.locator(".chart:not(.js-plotly-plot)")).to_have_count(0)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert not {"NaN", "undefined", "null", "Infinity"} & set(page.inner_text("#view").replace("×", " ").split())
    return page.inner_text("#view h2")


def card(page, title):
    return page.locator(f'section:has(> h3:has-text("{title}"))')


def rows(holder):
    """The cells' texts of the table in `holder`."""
    return [row.split("\t") for row in holder.locator("tbody tr").all_inner_texts()]
