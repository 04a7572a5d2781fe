"""This package keeps the variants: their files, their evidence, and which one is active."""
