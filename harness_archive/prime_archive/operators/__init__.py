"""Operators change variants for a search. Each takes a SearchRound, and returns a child."""
