"""This package looks for signs that the user is away, and that the GPU is free."""
