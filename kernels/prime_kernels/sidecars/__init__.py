"""Scripts that a kernel starts on Prime's own Python, for packages that a project may lack."""
