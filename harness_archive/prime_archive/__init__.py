"""Tasks, suites and the statistics that compare runs of them."""
