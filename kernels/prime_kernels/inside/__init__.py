"""The code that runs in the sandbox, on the project's Python (3.9 or later)."""
