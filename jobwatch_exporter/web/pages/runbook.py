"""Render the bundled runbook as HTML."""

import re
from functools import cache
from itertools import pairwise

from markdown_it import MarkdownIt

from jobwatch_exporter import resources


@cache
def render_runbook_html() -> str:
    """Return the runbook as an HTML fragment, with an anchor for each heading."""
    markdown = MarkdownIt("commonmark", {"html": False}).enable("table")
    tokens = markdown.parse(resources.RUNBOOK_FILE.read_text())
    for token, next_token in pairwise(tokens):
        if token.type == "heading_open":  # use GitHub's anchor names, so that the same fragment works on both sites
            token.attrSet("id", re.sub(r"[^\w -]", "", next_token.content.lower()).replace(" ", "-"))
        token.attrs.pop("style", None)  # table alignment; the Content-Security-Policy forbids inline styles
    html: str = markdown.renderer.render(tokens, markdown.options, {})
    # The other pages of the manual are not served, so replace each link to one with its file name.
    return re.sub(r'<a href="([\w-]+\.md)[^"]*">(.*?)</a>', r"\2 <small>(docs/\1)</small>", html)
