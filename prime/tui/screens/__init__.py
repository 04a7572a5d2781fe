"""These screens open over the conversation. Most are a `Picker`."""
