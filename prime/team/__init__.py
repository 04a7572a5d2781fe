"""This package runs `prime serve` for a team on PostgreSQL, with a queue, workers and Slack."""
