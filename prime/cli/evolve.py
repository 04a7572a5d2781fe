"""`prime evolve`."""

import sys
from typing import TYPE_CHECKING, Any

import click

from prime.cli import options
from prime.cli.context import open_runtime
from prime.cli.terminal import complain, dollars, print_json, print_lines, print_table
from prime.core.text import counted

if TYPE_CHECKING:
    from prime.evolution.plan import EvolutionPlan
    from prime.evolution.report import EvolutionReport
    from prime_archive.backend import SearchState

_OPERATORS = ["bootstrap", "reflect", "settings", "code", "roles", "model"]


@click.command()
@click.argument("name", metavar="SUITE")
@click.option(
    "--teacher", metavar="NAME[@URL]", help="The model that proposes. Default: the agent's."
)
@click.option(
    "--max-rollouts",
    "rollouts",
    type=click.IntRange(1, 10**7),
    default=400,
    metavar="N",
    help="Tries at a task, the gate's too. Default: 400.",
)
@click.option("--max-cost", type=float, metavar="USD", help="For all, the teacher too.")
@click.option("--max-time", metavar="TIME", help="Likewise, such as 90m or 2h.")
@click.option(
    "--operator",
    "operators",
    type=click.Choice(_OPERATORS, case_sensitive=False),
    multiple=True,
    help="Use only these. Default: all.",
)
@click.option("--try-model", "models", multiple=True, metavar="NAME", help="One for the agent.")
@click.option("--restart", is_flag=True, help="Do not resume a search that was cut short.")
@click.option("--seed", type=int, metavar="N", help="For the search's own choices.")
@options.for_rollouts
def evolve(
    name: str,
    teacher: str | None,
    rollouts: int,
    operators: tuple[str, ...],
    models: tuple[str, ...],
    restart: bool,
    seed: int | None,
    jobs: int,
    **settings: Any,
) -> None:
    """Search for a better variant of the harness, and promote it if it passes the gate.

    SUITE is as for `prime eval`. A search that was cut short goes on where it stopped.
    """
    from prime.evolution.plan import EvolutionPlan

    chosen = operators or _OPERATORS
    run(
        name,
        EvolutionPlan(rollouts, jobs, teacher, chosen, models, None, restart, seed),
        **settings,
    )


def run(
    name: str, plan: "EvolutionPlan", ray: str | None, as_json: bool, **settings: Any
) -> "EvolutionReport":
    from prime.cli.progress import ProgressBar, load_suite, until_signal
    from prime.evaluation.runner import RolloutRunner
    from prime.evolution.evolve import evolve as run_search

    def show(state: "SearchState") -> None:
        bar.set_postfix_str(dollars(state.cost) if state.cost else "", refresh=False)
        bar.update(state.rollouts - bar.n)

    with open_runtime(None, options.given(settings)) as runtime:
        suite = load_suite(runtime, name)
        with ProgressBar(plan.rollouts, "rollout") as bar:
            runner = RolloutRunner(runtime, suite, bar.tell, ray)
            report, ending = until_signal(run_search(runner, plan, show))
    if not report:
        complain("Interrupted. Run the same command to go on.")
        sys.exit(128 + ending)
    if as_json:
        print_json([report])
    else:
        _print(report)
    return report


def _print(report: "EvolutionReport") -> None:
    if report.operators:
        rows = [
            (name, *map(str, (c.tries, c.proposed, c.improved, c.rollouts)), f"{100 * c.gain:+.0f}")
            for name, c in report.operators.items()
        ]
        print_table(["OPERATOR", "TRIES", "PROPOSED", "IMPROVED", "ROLLOUTS", "POINTS"], rows)
        print_lines("")
    if report.figures:
        rows = [
            (
                name,
                f.model,
                str(f.tasks),
                f"{f.score:.0%}",
                f"{f.seconds:.1f} s",
                f"{f.tokens:,.0f}",
                dollars(f.cost),
                "unmeasured" if f.joules is None else f"{f.joules:,.0f} J",
            )
            for name, f in report.figures.items()
        ]
        headings = ["MODEL", "TASKS", "SCORE", "TIME", "TOKENS", "COST", "ENERGY"]
        print_table([report.split.upper(), *headings], rows)
        print_lines("")
    spent = f"It took {counted(report.rollouts, 'rollout')} and {report.seconds:,.0f} s"
    spent += f", and cost {dollars(report.cost)}." if report.cost else "."
    print_lines(spent, *_conclusion(report))


def _conclusion(report: "EvolutionReport") -> list[str]:
    if not report.verdict:
        tried = sum(each.proposed for each in report.operators.values())
        why = "No variant beat the active one on the validation tasks."
        if not tried:
            complaints = (
                f" {n}: {c.complaint}" for n, c in report.operators.items() if c.complaint
            )
            why = f"No proposal came to be measured.{''.join(complaints) or ' Raise the budget.'}"
        return [f"Nothing was gained. {why}"]
    name, change = report.variant, report.change
    if not change:
        ending = f"Nothing was promoted. To use it all the same: prime archive promote {name}"
    elif report.promoted:
        ending = f"{name} is promoted. To go back: prime archive rollback"
    else:
        ending = f"It waits for you: prime changes approve {change.id}"
    return [f"{name}: {report.verdict}", ending]
