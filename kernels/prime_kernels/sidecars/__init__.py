"""Sidecars are scripts that a kernel runs on Prime's Python, for packages a project may lack."""
