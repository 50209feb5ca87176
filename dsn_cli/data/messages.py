"""Formats lists of names and counts for notes and error messages."""

from collections.abc import Sequence


def format_names(names: Sequence[str], max_count: int = 12) -> str:
    """Join the first `max_count` names, quoted and cut to 40 characters, and count the others."""
    text = ", ".join(repr(name[:40]) for name in names[:max_count])
    return text + (f" and {len(names) - max_count:,} more" if len(names) > max_count else "")


def format_count(count: int, noun: str) -> str:
    """Return `count` with the singular or regular plural of `noun`, such as "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
