"""Measuring the agent: evaluation, evolution, and suites from the user's own work."""
