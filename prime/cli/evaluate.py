"""`prime eval`."""

import statistics
import sys
from typing import TYPE_CHECKING, Any

import click

from prime.cli import options
from prime.cli.terminal import complain, dollars, print_json, print_lines, print_table
from prime.core.events import Json

if TYPE_CHECKING:
    from prime.evaluation.evaluate import Evaluation
    from prime_archive.tasks import Outcome, Suite


@click.command("eval")
@click.argument("name", metavar="SUITE")
@click.option("--split", metavar="NAME", help="Only this split, or with `open` all but the sealed.")
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Only the first so many.")
@click.option(
    "--learn",
    "learns",
    is_flag=True,
    help="Take the tasks in order, and learn from their feedback.",
)
@click.option("--resume", is_flag=True, help="Keep the scores that this variant has.")
@options.for_rollouts
@options.variant
@click.option("--max-cost", type=float, metavar="USD", help="For all tasks together.")
@click.option("--max-tokens", type=int, metavar="N", help="Likewise.")
@click.option("--max-time", metavar="TIME", help="Likewise.")
@click.option(
    "--sandbox", type=click.Choice(["off", "workspace", "strict"]), help="Default: strict."
)
def evaluate(
    name: str,
    split: str | None,
    limit: int | None,
    jobs: int,
    ray: str | None,
    learns: bool,
    resume: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Score the agent on a suite of tasks.

    SUITE is a JSON Lines file, mine, house, house-long, humaneval, reasoning-gym[:NAMES]
    or metaclaw:DIR.
    """
    from prime.cli.progress import ProgressBar, load_suite, until_signal
    from prime.evaluation.evaluate import OUTAGES, Evaluation

    flags = options.given(settings)
    suite = load_suite(name, flags)

    def show(outcome: "Outcome") -> None:
        if as_json:
            print_json([outcome])
        if outcome.score is None:
            bar.say(f"{outcome.id} is unscored: {outcome.feedback}")
        bar.set_postfix(
            passed=sum(o.score == 1 for o in evaluation.progress.outcomes.values()), refresh=False
        )
        bar.update()

    bar = ProgressBar(len(suite.tasks), "task")
    with bar, Evaluation(suite, bar.tell, learns=learns, ray=ray, **flags) as evaluation:
        evaluation.narrow(split, limit)
        bar.reset(len((suite := evaluation.suite).tasks))
        _, ending = until_signal(evaluation.run(show, jobs, resume=resume))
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
    print_lines(f"{summary['tokens']:,} tokens, cost {dollars(summary['cost'])}.")
