"""`prime usage` and `prime doctor`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import prime
from prime.cli import options
from prime.cli.terminal import dollars, print_json, print_table, styled, write

_COLOURS = {"ok": "green", "note": "yellow", "problem": "red"}


def usage(
    days: Annotated[int, typer.Option(min=1, metavar="N", help="How far back.")] = 30,
    as_json: options.AsJson = False,
) -> None:
    """Show tokens and cost by day, model and purpose."""
    with prime.Client() as client:
        spent = client.usage(days)
    if as_json:
        print_json(spent)
        return
    counts = [(u.requests, u.input_tokens, u.cached_tokens, u.output_tokens) for u in spent]
    rows = [
        [u.day, u.model, u.purpose, *(f"{count:,}" for count in row), dollars(u.cost)]
        for u, row in zip(spent, counts, strict=True)
    ]
    totals = [f"{sum(row[column] for row in counts):,}" for column in range(4)]
    known = dollars(sum(u.cost or 0 for u in spent))
    cost = f"{known} + unknown" if any(u.cost is None for u in spent) else known
    headings = ["DAY", "MODEL", "PURPOSE", "REQUESTS", "IN", "CACHED", "OUT", "COST"]
    print_table(headings, [*rows, ["total", "", "", *totals, cost]])


def doctor(
    cwd: options.Cwd = None,
    model: options.Model = None,
    base_url: options.BaseUrl = None,
    as_json: options.AsJson = False,
) -> None:
    """Check the settings, log, kernel, sandbox and model. Exits with 1 if there is a problem."""
    import asyncio

    from prime.app.doctor import examine

    async def report() -> bool:
        statuses = set()
        workspace = (cwd or Path()).resolve()
        async for finding in examine(workspace, {"model": model, "base_url": base_url}):
            statuses.add(finding.status)
            if as_json:
                print_json([finding])
                continue
            status = styled(sys.stdout, finding.status.ljust(8), _COLOURS[finding.status])
            detail = styled(sys.stdout, finding.detail, None)
            write(sys.stdout, f"{status}{finding.name:14}{detail}\n")
        return "problem" in statuses

    raise typer.Exit(int(asyncio.run(report())))
