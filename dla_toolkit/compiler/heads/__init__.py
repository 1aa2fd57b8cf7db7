"""Recognizes a model's task from the end of its graph."""
