"""The archive library holds tasks, suites and variants, and searches for better variants."""
