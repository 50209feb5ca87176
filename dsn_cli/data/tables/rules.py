"""The parsing behavior of each version of `data.rules`, which stored runs and models keep."""


class Rules:
    """One flag for each change of behavior. All flags are true for a new run."""

    def __init__(self, version: int) -> None:
        self.detects_dates = version >= 2
        self.question_mark_is_empty = version >= 2
        self.keeps_categorical_spelling = version >= 2
        self.drops_rare_categories = version >= 2
        self.drops_sorted_counters = version >= 2
        # Pandas categories, the units of durations, NaN, and the schemas of all Parquet parts.
        self.uses_file_types = version >= 3
        # Times of day, durations, and numbers with a currency or percent sign.
        self.parses_quantities = version >= 3
        # Integers with leading zeros, and a few repeated numbers and words, are categories.
        self.detects_codes = version >= 3
        # True equals 1, and 007 equals 7.
        self.matches_equal_values = version >= 3
        # Otherwise the century of a two-digit year depends on the current date.
        self.stores_year_pivot = version >= 3
        # Indicators of empty cells, and date parts.
        self.derives_inputs = version >= 3
