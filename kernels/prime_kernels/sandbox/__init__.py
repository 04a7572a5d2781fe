"""What confined code may touch, and the three tools that can hold it to that."""
