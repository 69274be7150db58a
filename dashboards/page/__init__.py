"""The dashboard: one HTML file that holds its data, its scripts and Plotly."""

import importlib.metadata
from collections.abc import Sequence

import jinja2
from plotly.offline import get_plotlyjs

from tilefit.db.records import now

from ..gaps import Need
from ..results import Results
from ..text import FORMAT
from .data import PageData


def as_html(results: Results, needs: Sequence[Need], selectors: str) -> str:
    """`selectors` are the words that named the `needs`, if a model or a workload did."""
    loader = jinja2.PackageLoader(__name__, ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    data = PageData(results).build(needs) | {"selectors": selectors}
    return environment.get_template("page.html").render(
        data=data,
        plotly=get_plotlyjs() if data["devices"] else "",
        asset=lambda name: loader.get_source(environment, name)[0],
        has_own_results="user" in results.sources.values(),
        version=importlib.metadata.version("tilefit"),
        format=FORMAT,
        created=now(),
    )
