"""Data-parallel training on NumPy and CuPy arrays, with Horovod's names."""
