"""The embedded model: one process, shared by all sessions of a home."""
