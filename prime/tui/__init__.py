"""The terminal interface. It posts to the inbox and reads the log, and has no agent logic."""
