"""In this suite, a rule is taught through some kinds of question and tested on others.

Each domain has one rule that only the feedback states. No kind of question is in both the training
tasks and the test, so copying a solved example does not pass.
"""

import dataclasses
import math
from collections.abc import Callable
from random import Random
from typing import Any, NamedTuple

from prime_archive.suites.generated import THINGS, file_name
from prime_archive.tasks import Suite, SuiteError, Task, grade_exactly

_SPLITS = {"train": 6, "dev": 6, "test": 24}  # tasks of each domain
Question = Callable[[list[Any]], object]  # It gives the answer from a file's values.


class Data(NamedTuple):
    """A task's data is a file's text, with its values as written and as the rule reads them."""

    text: str
    as_written: list[Any]
    by_the_rule: list[Any]


@dataclasses.dataclass(frozen=True)
class Domain:
    """A domain has a kind of file, the rule for reading it, and its questions by their prompts."""

    name: str
    suffix: str
    rule: str
    draw: Callable[[Random], Data]
    taught: dict[str, Question]
    tested: dict[str, Question]


def _prices(random: Random) -> Data:
    cents = random.sample(range(125, 10_000, 25), random.randint(4, 7))
    rows = "".join(f"{random.choice(THINGS)},{each}\n" for each in cents)
    return Data(f"item,price\n{rows}", cents, [each / 100 for each in cents])


def _orders(random: Random) -> Data:
    orders = [
        (random.choice(THINGS[:5]), quantity, random.choice(["paid", "open", "void"]))
        for quantity in random.sample(range(1, 60), random.randint(5, 8))
    ]
    rows = "".join(f"{customer},{quantity},{status}\n" for customer, quantity, status in orders)
    counted = [order for order in orders if order[2] != "void"]
    return Data(f"customer,quantity,status\n{rows}", orders, counted)


def _entries(random: Random) -> Data:
    lines = [random.choice(["", "", "#"]) + word for word in random.sample(THINGS, 7)]
    return Data("\n".join(lines) + "\n", lines, [line for line in lines if line[0] != "#"])


def _readings(random: Random) -> Data:
    values = [random.choice([999, value, value]) for value in random.sample(range(1, 90), 7)]
    text = "".join(f"{value}\n" for value in values)
    return Data(text, values, [value for value in values if value != 999])


DOMAINS = [
    Domain(
        "prices",
        "csv",
        "Prices in our files are in cents, and we always report dollars.",
        _prices,
        taught={
            "What is the total of the price column in {}?": sum,
            "What is the price in the first row of {}?": lambda prices: prices[0],
        },
        tested={
            "What is the highest price in {}?": max,
            "How low does the price go in {}?": min,
            "By how much do the highest and lowest price in {} differ?": lambda p: max(p) - min(p),
        },
    ),
    Domain(
        "orders",
        "csv",
        "An order whose status is void never counts for anything.",
        _orders,
        taught={
            "How many orders are in {}?": len,
            "What is the total quantity in {}?": lambda orders: sum(each[1] for each in orders),
        },
        tested={
            "What is the largest quantity in {}?": lambda orders: max(each[1] for each in orders),
            "Who is the customer of the last order in {}?": lambda orders: orders[-1][0],
            "How many orders in {} have a quantity over 20?": lambda orders: len(
                [each for each in orders if each[1] > 20]
            ),
        },
    ),
    Domain(
        "entries",
        "txt",
        "Each line of our lists is an entry, but one that starts with # is a comment and no entry.",
        _entries,
        taught={
            "How many entries are in {}?": len,
            "What is the first entry in {}?": lambda entries: entries[0],
        },
        tested={
            "Which entry does {} end with?": lambda entries: entries[-1],
            "Which entry of {} comes first in sorted order?": min,
            "How many characters do the entries of {} have in all?": lambda x: len("".join(x)),
        },
    ),
    Domain(
        "readings",
        "log",
        "In our sensor logs, 999 means that the sensor was off. It is no reading.",
        _readings,
        taught={
            "{} has one reading a line. What is their sum?": sum,
            "{} has one reading a line. How many readings are there?": len,
        },
        tested={
            "{} has one reading a line. What is the peak?": max,
            "{} has one reading a line. Which came last?": lambda readings: readings[-1],
            "{} has one reading a line. How many are above 40?": lambda readings: len(
                [each for each in readings if each > 40]
            ),
        },
    ),
]


def house_transfer(form: str) -> Suite:
    """Build the suite. In the form "stated" each prompt gives its rule, which is the ceiling."""
    if form.lower() not in ("", "stated"):
        raise SuiteError(f"house-transfer has no form {form!r}. Use house-transfer:stated.")
    tasks = []
    for split, count in _SPLITS.items():
        for number in range(count):
            for domain in DOMAINS:
                task = _task(domain, split, number)
                prompt = f"{task.prompt}\n{domain.rule}" if form else task.prompt
                tasks.append(dataclasses.replace(task, prompt=prompt))
    return Suite(tasks, (), _grade)


def _task(domain: Domain, split: str, number: int) -> Task:
    """Draw data until the rule changes the answer, so that nobody passes without it."""
    key = f"{split}-{domain.name}-{number}"
    random = Random(key)
    questions = list((domain.tested if split == "test" else domain.taught).items())
    prompt, answer = questions[number % len(questions)]
    data = domain.draw(random)
    while len(data.by_the_rule) < 2 or answer(data.by_the_rule) == answer(data.as_written):
        data = domain.draw(random)
    file = file_name(random, domain.suffix)
    return Task(
        key,
        prompt.format(file),
        {file: data.text},
        str(answer(data.by_the_rule)),
        feedback=domain.rule,
        family=domain.name,
        split=split,
    )


def _grade(task: Task, answer: str) -> float:
    """Compare numbers by their value, so that 12.50 and $12.5 both pass for 12.5."""
    try:
        return float(math.isclose(float(answer.strip().lstrip("$")), float(task.answer or "")))
    except ValueError:
        return grade_exactly(task, answer)
