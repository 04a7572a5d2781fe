"""From the log to lessons, and from lessons back into turns."""
