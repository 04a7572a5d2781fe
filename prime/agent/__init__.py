"""This package has the agent's loop, and the prompt that the loop builds from the log."""
