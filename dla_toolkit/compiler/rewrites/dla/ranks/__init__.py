"""Rewrites of tensors that DLA cannot hold, for their rank, their batch or their size."""
