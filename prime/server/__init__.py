"""This package implements `prime serve`: a model endpoint that learns, and sessions over HTTP."""
