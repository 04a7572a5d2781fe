"""Screens that open over the conversation. Most are a `Picker`."""
