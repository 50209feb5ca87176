"""Reads the user's tables and encodes their columns as a network's inputs."""
