"""This library stores and searches skills and memories, adds lessons, and keeps track records."""
