"""The tests share these stand-in servers and drivers."""
