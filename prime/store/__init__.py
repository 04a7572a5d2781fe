"""This package keeps the event log, the inbox and Prime's other tables in one SQL database."""
