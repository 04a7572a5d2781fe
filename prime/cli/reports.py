"""`prime usage` reports what was spent, and `prime doctor` checks the installation."""

import sys
from collections.abc import AsyncIterator
from pathlib import Path

import click

import prime
from prime.cli import exit_codes, options
from prime.cli.terminal import dollars, print_json, print_table, styled, write

_COLOURS = {"ok": "green", "note": "yellow", "problem": "red"}


@click.command()
@click.option(
    "--days", type=click.IntRange(1), default=30, metavar="N", help="Default: the last 30."
)
@options.as_json
def usage(days: int, as_json: bool) -> None:
    """Show tokens and cost by day, model and purpose."""
    with prime.Client() as client:
        spent = client.usage(days)
    if as_json:
        print_json(spent)
        return
    counts = [
        (each.requests, each.input_tokens, each.cached_tokens, each.output_tokens) for each in spent
    ]
    rows = [
        [each.day, each.model, each.purpose, *(f"{count:,}" for count in row), dollars(each.cost)]
        for each, row in zip(spent, counts, strict=True)
    ]
    totals = [f"{sum(row[column] for row in counts):,}" for column in range(4)]
    known = dollars(sum(each.cost or 0 for each in spent))
    cost = f"{known} + unknown" if any(each.cost is None for each in spent) else known
    headings = ["DAY", "MODEL", "PURPOSE", "REQUESTS", "IN", "CACHED", "OUT", "COST"]
    print_table(headings, [*rows, ["total", "", "", *totals, cost]])


@click.command()
@options.cwd
@options.model
@options.base_url
@click.option("--live", is_flag=True, help="Also try a long session on the model, for a few cents.")
@options.as_json
def doctor(
    cwd: str | None, model: str | None, base_url: str | None, live: bool, as_json: bool
) -> None:
    """Check the settings, log, disk, kernel, sandbox and model. Exits with 1 on a problem."""
    import asyncio

    from prime.app.doctor import Diagnosis, run_checks, settings_of
    from prime.core.home import Home

    workspace = Path(cwd or ".").resolve()
    flags = {"model": model, "base_url": base_url}

    async def findings() -> AsyncIterator[Diagnosis]:
        async for finding in run_checks(workspace, flags):
            yield finding
        if live and finding.status != "problem":  # the last is about the model
            from prime.app.live_check import check_live

            async for finding in check_live(settings_of(Home.find(), workspace, flags)):
                yield finding

    async def report() -> bool:
        statuses = set()
        async for finding in findings():
            statuses.add(finding.status)
            if as_json:
                print_json([finding])
                continue
            status = styled(sys.stdout, finding.status.ljust(8), _COLOURS[finding.status])
            detail = styled(sys.stdout, finding.detail, None)
            write(sys.stdout, f"{status}{finding.name:14}{detail}\n")
        return "problem" in statuses

    has_problem = asyncio.run(report())
    sys.exit(exit_codes.FAILED if has_problem else 0)
