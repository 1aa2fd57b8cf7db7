"""Rewrites of layers that only move numbers: slices, gathers, shuffles and moves of blocks."""
