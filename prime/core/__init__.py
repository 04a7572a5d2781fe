"""This package has what every other layer shares: events, errors and settings."""
