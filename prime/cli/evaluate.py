"""`prime eval`."""

import asyncio
import contextlib
import dataclasses
import signal
import statistics
import sys
from typing import TYPE_CHECKING, Any

import click

from prime.cli import options
from prime.cli.terminal import complain, dollars, print_json, print_table, write
from prime.core.errors import UsageError
from prime.core.events import Json, Live, Notice
from prime_kernels.output import plain

if TYPE_CHECKING:
    from prime.app.evaluation import Evaluation, Outcome
    from prime_archive.tasks import Suite


@click.command("eval")
@click.argument("name", metavar="SUITE")
@click.option("--split", metavar="NAME", help="Only the tasks of this split.")
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Only the first so many.")
@click.option(
    "--jobs",
    type=click.IntRange(1, 256),
    default=4,
    metavar="N",
    help="Tasks at a time. Default: 4.",
)
@click.option(
    "--learn",
    "learns",
    is_flag=True,
    help="Take the tasks in order, and learn from their feedback.",
)
@click.option("--resume", is_flag=True, help="Keep the scores of the last such run.")
@options.no_skills
@options.as_json
@options.model
@options.base_url
@click.option("--max-steps", type=int, metavar="N", help="For each task. Default: 30.")
@click.option("--max-cost", type=float, metavar="USD", help="For all tasks together.")
@click.option("--max-tokens", type=int, metavar="N", help="Likewise.")
@click.option("--max-time", metavar="TIME", help="Likewise.")
@click.option("--cell-timeout", metavar="SECONDS", help="For one cell or check. Default: 600.")
@click.option(
    "--sandbox", type=click.Choice(["off", "workspace", "strict"]), help="Default: strict."
)
def evaluate(
    name: str,
    split: str | None,
    limit: int | None,
    jobs: int,
    learns: bool,
    resume: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Score the agent on a suite of tasks.

    SUITE is a JSON Lines file, house, house-long, humaneval, reasoning-gym[:NAMES] or metaclaw:DIR.
    """
    from tqdm import tqdm

    from prime.app.evaluation import OUTAGES, Evaluation
    from prime.cli.transcript import Transcript

    suite, transcript = _suite(name, split, limit), Transcript(sys.stderr)
    flags = options.given(settings)

    def tell(news: Notice | Live) -> None:
        if isinstance(news, Notice):
            bar.write(plain(news.text), sys.stderr)
        else:
            transcript.show(news)

    def show(outcome: "Outcome") -> None:
        if as_json:
            print_json([outcome])
        if outcome.score is None:
            tell(Notice(f"{outcome.id} is unscored: {outcome.feedback}"))
        bar.set_postfix(
            passed=sum(o.score == 1 for o in evaluation.progress.outcomes.values()), refresh=False
        )
        bar.update()

    with Evaluation(suite, tell, learns=learns, **flags) as evaluation:
        if learns and (evaluation.settings.learn == "off" or not evaluation.settings.skills):
            raise UsageError("--learn needs the library, and a `learn` setting that is not off.")
        with tqdm(total=len(suite.tasks), unit="task", disable=None, leave=False) as bar:
            ending = asyncio.run(_until_signal(evaluation.run(show, jobs, resume=resume)))
        summary = _summary(suite, evaluation)
    if as_json:
        print_json([summary])
    else:
        _print(summary)
    progress = evaluation.progress
    if ending or progress.stopped:
        complain(f"{progress.stopped or 'Interrupted.'} Go on with --resume.")
    if ending:
        sys.exit(128 + ending)
    if progress.stopped and progress.outages < OUTAGES:
        sys.exit(3)
    sys.exit(4 if progress.stopped or summary["score"] is None else 0)


def _suite(name: str, split: str | None, limit: int | None) -> "Suite":
    from prime_archive.suites import load_suite
    from prime_archive.tasks import SuiteError

    try:
        suite = load_suite(name)
    except SuiteError as error:
        raise UsageError(str(error)) from error
    if not (tasks := [t for t in suite.tasks if split is None or t.split.lower() == split.lower()]):
        known = ", ".join(sorted({task.split for task in suite.tasks} - {""})) or "none"
        raise UsageError(f"No task is of the split {split!r}. The suite has: {known}.")
    return dataclasses.replace(suite, tasks=tasks[:limit])


async def _until_signal(work: Any) -> int:
    """Returns the signal's number, or 0."""
    task, caught = asyncio.ensure_future(work), [0]

    def stop(number: int) -> None:
        caught.append(number)
        task.cancel()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop, number)
    with contextlib.suppress(asyncio.CancelledError):
        await task
    return caught[-1]


def _summary(suite: "Suite", evaluation: "Evaluation") -> Json:
    from prime_archive.statistics import interval

    def tally(family: str | None) -> Json:
        outcomes = [
            evaluation.progress.outcomes.get(t.id)
            for t in suite.tasks
            if family in (None, t.family)
        ]
        scores = [each.score for each in outcomes if each and each.score is not None]
        return {
            "passed": scores.count(1),
            "failed": len(scores) - scores.count(1),
            "unscored": len(outcomes) - len(scores),
            "score": statistics.fmean(scores) if scores else None,
            "interval": interval(scores) if scores else None,
        }

    families = {name: tally(name) for name in dict.fromkeys(t.family for t in suite.tasks) if name}
    spent = {
        "tokens": sum(each.tokens for each in evaluation.progress.outcomes.values()),
        "cost": evaluation.cost,
    }
    return {"kind": "result", **tally(None), **spent, "families": families}


def _print(summary: Json) -> None:
    def row(name: str, tally: Json) -> list[str]:
        counts = [str(tally[key]) for key in ("passed", "failed", "unscored")]
        if tally["score"] is None:
            return [name, *counts, "", ""]
        return [
            name,
            *counts,
            f"{tally['score']:.0%}",
            "{:.0%} to {:.0%}".format(*tally["interval"]),
        ]

    rows = [row(*each) for each in (*summary["families"].items(), ("all", summary))]
    print_table(["FAMILY", "PASSED", "FAILED", "UNSCORED", "SCORE", "95% INTERVAL"], rows)
    write(sys.stdout, f"{summary['tokens']:,} tokens, cost {dollars(summary['cost'])}.\n")
