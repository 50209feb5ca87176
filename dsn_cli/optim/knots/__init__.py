"""Knot moves: removal, merging and insertion."""
