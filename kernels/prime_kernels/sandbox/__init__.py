"""What confined code may touch, and the back ends that can hold it to that."""
