"""The workspace's files: what each step changed, and how to take that back."""
