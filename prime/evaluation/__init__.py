"""This package measures the agent on suites, and builds suites from the user's own work."""
