"""The wiring that every front end uses."""
