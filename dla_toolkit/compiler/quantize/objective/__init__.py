"""What the quantizer minimizes: the error in what the task reads, and how each tensor bears on it."""
