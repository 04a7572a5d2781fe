"""This package serves published apps, each in a sandbox, on its own origin, behind a login."""
