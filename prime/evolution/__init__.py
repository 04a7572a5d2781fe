"""Search for a better variant of the harness, and promote it if it passes the gate."""
