"""This package is the `prime` command."""
