"""This is the terminal interface. It posts to the inbox and reads the log, with no agent logic."""
