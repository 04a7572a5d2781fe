"""Events, errors and settings: what every other layer speaks."""
