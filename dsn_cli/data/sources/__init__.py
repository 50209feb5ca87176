"""Loaders for the built-in data sets and for the user's files."""
