"""Time recall from a large library, beside a bare LanceDB query.

It exits with 1 if a target is missed.
"""

import itertools
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import lancedb
from overhead import BY_URL, measure, prime
from targets import report

from prime.agent.prompts import Prompts
from prime.agent.state import AgentState
from prime.library.recall import Recall
from prime.runtime.runtime import Runtime
from prime_skills.embedder import SMALL, Embedder

SIZES, QUERIES, TOKENS, STARTS = (100, 1000, 10_000), 100, 2000, 7
# A skill has the first wording of each part, and the task that should recall it the second.
ACTIONS = """delete/remove old|compress/shrink|encrypt/protect with a key
translate/put into French|validate/check|merge/combine|sort/put in order
archive/put into storage|summarise/sum up briefly|print/make paper copies of
email/send by mail|rename/give new names to|deduplicate/drop repeats from
upload/put online|count/tally|restore/bring back
anonymise/strip personal details from|sign/put a signature on
compare/find differences in|split/divide"""
THINGS = """invoices/bills|photos/pictures|contracts/agreements|server logs/logs
spreadsheets/spreadsheets|videos/clips|recipes/recipes|resumes/job applications
maps/maps|receipts/receipts|slides/presentations|surveys/questionnaires
songs/music tracks|tickets/support tickets|manuals/handbooks|timetables/schedules
blueprints/building plans|payslips/salary slips|transcripts/transcripts
certificates/certificates"""
OWNERS = """Lisbon Oslo Cairo Lima Tokyo Nairobi Dublin Quito Seoul Vienna Perth Denver Mumbai
Zagreb Accra Havana Geneva Manila Ottawa Riga Tunis Bogota Hanoi Naples Austin"""


def pairs(table: str) -> list[list[str]]:
    return [each.split("/") for line in table.split("\n") for each in line.split("|")]


def cases() -> list[tuple[str, str]]:
    """Make 10,000 skills with their tasks. Each has dozens that differ from it in one part."""
    found = [
        (f"How to {a[0]} the {t[0]} of the {o} office.", f"Please {a[1]} our {t[1]} from {o}")
        for a, t, o in itertools.product(pairs(ACTIONS), pairs(THINGS), OWNERS.split())
    ]
    random.Random(0).shuffle(found)
    return found


def shelve(home: Path, skills: list[tuple[str, str]]) -> None:
    for number, (about, _) in enumerate(skills):
        if not (folder := home / "skills" / f"s{number}").exists():
            folder.mkdir(parents=True)
            text = f"---\nname: s{number}\ndescription: {about}\n---\n{about} Run step {number}.\n"
            (folder / "SKILL.md").write_text(text)


def seconds(work: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def row(home: Path, size: int) -> tuple[float, int]:
    """Return recall's time over the bare query's, and the most bytes that it showed."""
    shelve(home, skills := cases()[:size])
    tasks = [task for _, task in skills[:QUERIES]]
    with Runtime(home) as runtime:
        recall = Recall(runtime.users_editor(None, print).library, Prompts())

        def ours(task: str):
            return recall(task, AgentState(), TOKENS, as_examples=False)

        indexing, found = seconds(ours, "Begin"), list(map(ours, tasks))
        [folder] = (home / "cache/index").glob("*/")
        table, embed = (
            lancedb.connect(folder).open_table("texts"),
            Embedder(SMALL, home / "cache/embedders", print),
        )

        def bare(task: str):
            return (
                table.search(query_type="hybrid")
                .vector(embed([task])[0])
                .text(task)
                .limit(5)
                .to_list()
            )

        times = [(seconds(ours, task), seconds(bare, task)) for task in tasks]
    mine, theirs = (1000 * statistics.fmean(each) for each in zip(*times, strict=True))
    hits = sum(str(home / "skills" / f"s{n}") in each.used for n, each in enumerate(found))
    shown = max(len(each.text.encode()) for each in found)
    timings = f"{mine:.0f} | {theirs:.0f}"
    print(f"| {size:,} | {hits / QUERIES:.0%} | {timings} | {shown} | {indexing:.0f} |", flush=True)
    return mine / theirs, shown


def main(home: Path) -> int:
    os.environ["PRIME_HOME"] = str(home)
    harness, small = prime(*BY_URL, "--no-learn"), cases()[:30]
    starts = [
        (measure(harness, 1).start, measure(harness, 1, lambda home: shelve(home, small)).start)
        for _ in range(STARTS)
    ]
    empty, stocked = map(statistics.median, zip(*starts, strict=True))
    print("| Skills | In the top five | Recall, ms | Bare query, ms | Bytes shown | Indexing, s |")
    print("|---|---|---|---|---|---|")
    (_, few), _, (ratio, many) = (row(home, size) for size in SIZES)
    return report(
        [
            ("Recall over a bare query, at 10,000", ratio, 2),
            ("Bytes shown at 10,000, over 100", many / few, 1.1),
            ("Start with 30 skills, over none", stocked / empty, 1.1),
        ]
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(Path(temporary).resolve()))
