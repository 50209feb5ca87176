"""The range of a network's slopes in each input: proven bounds, and a search."""
