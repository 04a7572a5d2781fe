"""This package defines what sandboxed code may touch, and the back ends that enforce it."""
