"""Learning turns the log into lessons, and writes them into the library for later turns."""
