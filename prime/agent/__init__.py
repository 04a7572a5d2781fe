"""The loop, and the prompt that it builds from the log."""
