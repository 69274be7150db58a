"""The dashboard: one HTML file that holds its data, its scripts and Plotly."""

import importlib.metadata

import jinja2
from plotly.offline import get_plotlyjs

from tilefit.db.records import now

from ..text import FORMAT
from .data import Json


def as_html(data: Json) -> str:
    loader = jinja2.PackageLoader(__name__, ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template("page.html").render(
        data=data,
        plotly=get_plotlyjs() if data["devices"] else "",
        asset=lambda name: loader.get_source(environment, name)[0],
        version=importlib.metadata.version("tilefit"),
        format=FORMAT,
        created=now(),
    )
