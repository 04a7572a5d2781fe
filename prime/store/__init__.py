"""The event log and the inbox, in one SQL database."""
