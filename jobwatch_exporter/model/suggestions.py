"""Finds "did you mean" suggestions for unknown names."""

import difflib
import heapq
from collections.abc import Collection

_MAX_CANDIDATES = 500  # comparing with each of 100,000 names would take seconds


def find_closest_match(name: str, candidates: Collection[str], cutoff: float = 0.6) -> str | None:
    """Return the candidate most similar to `name`, or None if none reaches the similarity `cutoff` (0 to 1)."""
    if len(candidates) > _MAX_CANDIDATES:
        # A typo rarely changes both the prefix and the suffix.
        prefix, suffix = name[:2].casefold(), name[-2:].casefold()
        similar_candidates = (
            candidate
            for candidate in candidates
            if (folded_candidate := candidate.casefold()).startswith(prefix) or folded_candidate.endswith(suffix)
        )
        candidates = heapq.nsmallest(
            _MAX_CANDIDATES, similar_candidates, key=lambda candidate: abs(len(candidate) - len(name))
        )
    return next(iter(difflib.get_close_matches(name[:200], candidates, 1, cutoff)), None)


def format_suggestion(name: str, candidates: Collection[str]) -> str:
    """Return `; did you mean 'x'?` to append to a message, or an empty string if no candidate is similar."""
    return f"; did you mean {match!r}?" if (match := find_closest_match(name, candidates)) else ""
