"""This package has what every front end uses: the public client and the session controls."""
