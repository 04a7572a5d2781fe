"""Start, run, interrupt and sandbox IPython kernels. Not public API."""
