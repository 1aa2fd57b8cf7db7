"""The benchmarks of what a running program pays: packing, resizing, submitting and decoding."""
