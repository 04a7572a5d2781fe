"""This package runs in the sandbox, on the project's Python (3.9 or later).

Snapshots pickle the names of its modules, classes and attributes, so a rename here loses users'
variables. The model reads the docstrings of the helpers, through `help`.
"""
