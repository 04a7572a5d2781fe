"""This package runs a session: it owns its lease, budget, kernels, sandbox and rewinds."""
