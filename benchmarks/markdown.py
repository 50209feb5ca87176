"""Prints benchmark results as Markdown tables."""


def print_row(*cells: str) -> None:
    """Print one table row."""
    print("|", " | ".join(cells), "|", flush=True)


def print_heading(*cells: str) -> None:
    """Start a table with `cells` as its column names."""
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))
