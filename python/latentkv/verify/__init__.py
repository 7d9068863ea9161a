"""The checks behind `latentkv verify`. They need only NumPy on the CPU, and PyTorch to reach a GPU."""
