"""The engine runs an embedded model in one process, which all sessions of a home share."""
