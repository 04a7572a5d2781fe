"""This package trains adapters: it collects data, runs the trainer, and gates the result."""
