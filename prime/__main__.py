"""Run the `prime` command, for `python -m prime`."""

from prime.cli.main import main

main()
