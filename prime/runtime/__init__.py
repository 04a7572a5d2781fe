"""The runtime holds the settings, the store and the archive, and opens sessions."""
