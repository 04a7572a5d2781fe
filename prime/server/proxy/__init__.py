"""This package is a proxy between another agent and its model. Start reading at exchange.py."""
