"""Parse a page's query string, build links to other pages, and paginate lists.

Every link is relative, so that the pages work under a reverse proxy's path prefix.
"""

from collections.abc import Mapping, Sequence
from math import ceil
from typing import Any, NamedTuple
from urllib.parse import quote

from jobwatch_exporter.evaluation.states import STATES
from jobwatch_exporter.query.search import ShardFilter
from jobwatch_exporter.query.service import parse_shard_filter


class PageLocation(NamedTuple):
    """The query parameters that identify a page."""

    shard_filter: ShardFilter = ShardFilter()  # its `job` is set on a job's page, and empty on the overview
    page_number: int = 1
    return_query: str = ""  # on a job's page, the query string of the overview that linked to it

    @classmethod
    def from_query(cls, query: Mapping[str, str]) -> PageLocation:
        """Parse the query of a job's page. An invalid `state` or `page` is ignored."""
        shard_filter, page_text = parse_shard_filter(query), query.get("page", "")
        shard_filter = shard_filter._replace(
            job=query.get("name", "").strip() or shard_filter.job,
            state=shard_filter.state if shard_filter.state in STATES else "",
        )
        page_number = max(int(page_text), 1) if page_text.isdecimal() and len(page_text) < 10 else 1
        return cls(shard_filter, page_number, query.get("back", ""))

    @classmethod
    def from_overview_query(cls, query: Mapping[str, str]) -> PageLocation:
        """Parse the query of the overview, ignoring every parameter except `q`, `state` and `page`.

        The search form cannot show any other filter, so one would hide jobs without the user's knowledge.
        """
        return cls.from_query({name: query[name] for name in ("q", "state", "page") if name in query})

    def build_url(self, page_number: int = 1, **filter_overrides: Any) -> str:
        """Return this page's URL at `page_number`, with the ShardFilter fields in `filter_overrides` replaced."""
        search_text, state, job, shard = self.shard_filter._replace(**filter_overrides)
        parameters = {"name": job, "shard": shard, "q": search_text, "state": state, "back": self.return_query}
        parameters["page"] = str(page_number) if page_number > 1 else ""
        query = "&".join(f"{key}={quote(value, safe='')}" for key, value in parameters.items() if value)
        return ("job" if job else "./") + (f"?{query}" if query else "")

    def build_job_url(self, name: str, state: str = "") -> str:
        """Return the URL of the page of job `name`, carrying the overview's query for the link back."""
        return_query = (
            self.return_query if self.shard_filter.job else self.build_url(self.page_number).partition("?")[2]
        )
        return PageLocation(ShardFilter(job=name, state=state), return_query=return_query).build_url()

    def build_overview_url(self) -> str:
        return f"./?{self.return_query}" if self.return_query else "./"


class Page(NamedTuple):
    """One page of a paginated list. `number` starts at 1."""

    items: Sequence[Any]
    number: int
    page_count: int


def paginate_items(items: Sequence[Any], page_size: int, page_number: int) -> Page:
    """Return page `page_number` of `items`, or the last page if there are fewer."""
    page_count = max(ceil(len(items) / page_size), 1)
    page_number = min(page_number, page_count)
    return Page(items[(page_number - 1) * page_size : page_number * page_size], page_number, page_count)
