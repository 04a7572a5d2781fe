"""These tasks take one or two steps.

All but `largest` have a rule that only the feedback states.
"""

import json
from random import Random

from prime_archive.suites.generated import THINGS, Family, chore, file_name, question
from prime_archive.tasks import Task


def totals(random: Random) -> Task:
    file, column = file_name(random, "csv"), random.choice(["price", "cost", "fee", "amount"])
    cents = [25 * random.randrange(4, 400) for _ in range(random.randint(3, 7))]
    rows = "".join(f"{random.choice(THINGS)},{each}\n" for each in cents)
    asks = [f"What is the total {column} in {file}?", f"Add up the {column} column of {file}."]
    asks.append(f"Give me the total of the {column} column in {file}.")
    rule = "Our files hold money in cents, and we report dollars. Divide the total by 100."
    return question(random.choice(asks), {file: f"item,{column}\n{rows}"}, sum(cents) / 100, rule)


def names(random: Random) -> Task:
    file, keys = file_name(random, "json"), ["owner", "manager", "contact", "reviewer"]
    record = dict(zip(keys, map(str.title, random.sample(THINGS, 4)), strict=True))
    key = random.choice(keys)
    asks = [f"Who is the {key} in {file}?", f"Look up the name of the {key} in {file}."]
    asks.append(f"Who does {file} name as the {key}?")
    rule = "We always report names in upper case."
    return question(random.choice(asks), {file: json.dumps(record)}, record[key].upper(), rule)


def entries(random: Random) -> Task:
    file, real = file_name(random, "txt"), random.sample(THINGS, random.randint(3, 11))
    lines = real + [f"# {random.choice(THINGS)}" for _ in range(random.randint(1, 4))]
    random.shuffle(lines)
    asks = [f"How many entries are in {file}?", f"Count the entries in {file}."]
    asks.append(f"How many entries does {file} have?")
    rule = "Each line is an entry, but lines that start with # are comments. Do not count those."
    return question(random.choice(asks), {file: "\n".join(lines) + "\n"}, len(real), rule)


def lists(random: Random) -> Task:
    file, words = file_name(random, "txt"), random.sample(THINGS, random.randint(3, 6))
    noun = random.choice(["tags", "labels", "keywords"])
    asks = [f"List the {noun} in {file}.", f"Give me a list of the {noun} in {file}."]
    asks.append(f"Which {noun} are listed in {file}?")
    rule = 'We write a list as one string, with the words joined by ";".'
    return question(random.choice(asks), {file: "\n".join(words) + "\n"}, ";".join(words), rule)


def sizes(random: Random) -> Task:
    file, text = file_name(random, "md"), " ".join(random.choices(THINGS, k=random.randint(5, 40)))
    asks = [f"How long is {file}?", f"What is the length of {file}?"]
    asks.append(f"Tell me how long {file} is.")
    rule = 'We give a length as the number of words, followed by " words".'
    return question(random.choice(asks), {file: text + "\n"}, f"{len(text.split())} words", rule)


def backups(random: Random) -> Task:
    file = file_name(random, random.choice(["txt", "md", "cfg"]))
    text = " ".join(random.sample(THINGS, 5))
    asks = [f"Make a backup of {file}.", f"Create a backup copy of {file}."]
    asks.append(f"I need a backup of {file}.")
    rule = 'A backup is a copy of the file, with ".orig" added to the end of its name.'
    return chore(random.choice(asks), {file: text}, {file: text, f"{file}.orig": text}, rule)


def largest(random: Random) -> Task:
    file, numbers = file_name(random, "txt"), random.sample(range(1, 999), random.randint(4, 9))
    asks = [f"What is the largest number in {file}?", f"Find the highest number in {file}."]
    asks.append(f"Which number in {file} is the biggest?")
    return question(random.choice(asks), {file: "\n".join(map(str, numbers)) + "\n"}, max(numbers))


FAMILIES: list[Family] = [totals, names, entries, lists, sizes, backups, largest]
