"""The buffer holds what the trainer learns from. It is read from the log each time."""
