"""This private library starts, runs, interrupts and sandboxes IPython kernels."""
