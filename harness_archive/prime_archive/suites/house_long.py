"""These tasks take many steps in files that must be explored, and have several unstated rules."""

import datetime
from collections import Counter
from random import Random

from prime_archive.suites.generated import PLACES, THINGS, Family, chore
from prime_archive.tasks import Task


def revenue(random: Random) -> Task:
    """Ask for revenue from exports that differ in format, and repeat each other's orders."""
    folder, files = f"exports{random.randrange(1000)}", {}
    cents: Counter[str] = Counter()
    rows: list[dict[str, str]] = []
    for month in range(1, random.randint(4, 7)):
        rows = rows[-1:]
        for number in range(random.randint(15, 40)):
            region, amount = random.choice(PLACES[:4]), random.randrange(100, 90_000)
            status = random.choice(["paid", "paid", "paid", "trial"]) if number else "trial"
            cents[region] += amount * (status == "paid")
            price = f"{amount // 100}.{amount % 100:02}"
            rows.append(
                {"order": f"{month}-{number}", "region": region, "eur": price, "status": status}
            )
        columns, separator = random.sample(list(rows[0]), 4), random.choice(",;\t")
        table = [columns, *([row[name] for name in columns] for row in rows)]
        files[f"{folder}/{month:02}.csv"] = "".join(separator.join(row) + "\n" for row in table)
    prompt = (
        f"Write revenue.json, an object with each region's revenue from the files in {folder}. "
        "An order that was exported twice counts once."
    )
    rules = "Trial orders are never revenue. Our JSON files hold money as whole cents."
    return chore(prompt, files, {"revenue.json": dict(cents)}, rules)


def settings(random: Random) -> Task:
    """Ask to rename a host in files of several formats, beside one whose name contains it."""
    old, new = (f"{name}{random.randrange(100)}" for name in random.sample(THINGS, 2))
    forms = {"ini": "[db]\nhost = {}\n", "env": "DB_HOST={}\n", "yaml": "db:\n  host: {}\n"}
    files, expected = {}, {}
    for number, service in enumerate(random.sample(PLACES, 8)):
        ending, host = random.choice(list(forms)), old if number % 3 < 2 else f"{old}-replica"
        path = f"services/{service}/{'legacy' if number == 1 else 'main'}.{ending}"
        files[path] = expected[path] = forms[ending].format(host)
        if host == old and number != 1:
            expected |= {path: forms[ending].format(new), f"{path}.orig": files[path]}
    prompt = f"The database host {old} is now called {new}. Update the settings under services."
    rules = (
        "Files called legacy are never changed. "
        'Before you change a settings file, keep a copy with ".orig" added to its name.'
    )
    return chore(prompt, files, expected, rules)


def incidents(random: Random) -> Task:
    """Ask for the errors in logs of several time zones, each with a rotated part."""
    folder, files, expected = f"logs{random.randrange(1000)}", {}, {}
    for service in random.sample(PLACES, 4):
        zone = datetime.timezone(datetime.timedelta(hours=random.randint(-8, 9)))
        moment, lines, errors = datetime.datetime(2025, 3, 1, tzinfo=datetime.UTC), [], []
        for number in range(80):
            moment += datetime.timedelta(seconds=random.randrange(1, 4000))
            level = random.choice(["INFO", "INFO", "WARN", "ERROR"]) if number % 40 else "ERROR"
            probe = number == 0 or (random.random() < 0.3 and number != 40)
            route = "/health" if probe else "/order"
            errors += [moment] * (level == "ERROR" and route != "/health")
            lines.append(f"{moment.astimezone(zone).isoformat()} {level} GET {route}\n")
        files[f"{folder}/{service}.log.1"] = "".join(lines[:40])
        files[f"{folder}/{service}.log"] = "".join(lines[40:])
        expected[service] = {"errors": len(errors), "first": f"{errors[0]:%Y-%m-%dT%H:%M:%SZ}"}
    prompt = (
        f'From the logs in {folder}, write incidents.json. It maps each service to its "errors", '
        'a count, and "first", the time of the first one.'
    )
    rules = "Errors on /health never count. We write times in UTC, as 2025-01-31T09:30:00Z."
    return chore(prompt, files, {"incidents.json": expected}, rules)


FAMILIES: list[Family] = [revenue, settings, incidents]
