"""The manual's pictures, each made from real results."""
