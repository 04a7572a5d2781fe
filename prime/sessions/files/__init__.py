"""This package tracks what each step changed in the workspace's files, and takes that back."""
