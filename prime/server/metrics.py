"""This module defines what /metrics reports. No label holds a name or a text."""

from prometheus_client import Counter, Gauge, Histogram

_SECONDS = 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100

REQUESTS = Counter("prime_requests", "HTTP requests", ["route", "status"])
IN_FLIGHT = Gauge("prime_proxy_in_flight", "Requests that are with the model")
FIRST_BYTE = Histogram("prime_proxy_first_byte_seconds", "To a reply's start", buckets=_SECONDS)
RECALL = Histogram("prime_proxy_recall_seconds", "Recall for one request", buckets=_SECONDS)
STEPS = Counter("prime_proxy_steps", "Proxied replies that are in the log")
TOKENS = Counter("prime_proxy_tokens", "Tokens of proxied requests", ["kind"])
LEARNING_FAILURES = Counter("prime_learning_failures", "Failures to recall, record or learn")
SESSIONS = Gauge("prime_sessions_open", "Prime's own sessions that this process runs")
WORKERS = Gauge("prime_workers", "A team's workers that are alive")
WAITING = Gauge("prime_jobs_waiting", "Jobs in a team's queue")
