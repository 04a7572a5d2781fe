"""Owning a session while it runs: its lease, budget, kernel and stops."""
