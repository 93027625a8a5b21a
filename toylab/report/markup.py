"""The templates, which escape all text."""

from functools import cache

import jinja2

# A cell that reads exactly like a key becomes a badge of that style.
BADGES = {
    "holds": "holds",
    "does not hold": "fails",
    "undecided": "undecided",
    "confounded": "confounded",
    "not measured": "unmeasured",
}


def render(template: str, **values: object) -> str:
    return _templates().get_template(template).render(values)


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("toylab.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(badges=BADGES)
    return templates
