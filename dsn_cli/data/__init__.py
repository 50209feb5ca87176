"""Data sources, table parsing, partitioning into splits, and scaling."""
