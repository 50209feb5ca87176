"""Traces a torch model and finds its layers of neurons."""
