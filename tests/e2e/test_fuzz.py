"""Each parser is given good text that was damaged at random, and reads it or says why not.

`FUZZ_ROUNDS=50000 pytest tests/e2e/test_fuzz.py` tries harder.
"""

import contextlib
import datetime
import json
import os
import re
from random import Random

import pytest

from prime.core import settings
from prime.core.errors import UsageError
from prime.core.text import well_formed
from prime.store.schedules import next_time
from prime.tools.mcp_servers import McpCatalogue, entries_in
from prime.tools.user_messages import compose
from prime.variants import variant_files
from prime_archive.tasks import SuiteError, read_suite
from prime_skills import entry
from prime_trainer.away.calendar import busy_spans
from prime_trainer.away.hours import read_hours
from prime_trainer.episodes import TrainerError

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "300"))
NOW = datetime.datetime(2026, 3, 2, 9, 30, tzinfo=datetime.UTC)
VALUES = ["null", "true", "0", "-1", "1e999", "nan", "inf", "9" * 400, "[]", "{}", "[[]]", '""']
VALUES += ['"\\u0000"', '"\\ud800"', '".."', '"/"', f'"{"9" * 400}"', '{"a": 1}', "2026-02-30"]
SCRAPS = [*"\0\r\n\t\"'\\{}[]:=,#%$@*/-~!&?²\ufeff\u2028", "---", "```", "0001", "99991231"]
_TOKEN = re.compile(r'"[^"\n]*"|\w+|.', re.S)


def damaged(text, random):
    tokens = _TOKEN.findall(text)
    for _ in range(random.randint(1, 3)):
        words = [at for at, token in enumerate(tokens) if len(token) > 1 or token.isalnum()]
        at = random.choice(words if words and random.random() < 0.7 else range(len(tokens)))
        token = tokens[at]
        within = token[:-1] + random.choice(SCRAPS) + token[-1:]
        choices = [random.choice(VALUES)] * 3 + ["", random.choice(tokens), within]
        tokens[at] = random.choice([*choices, random.choice(SCRAPS)])
    return "".join(tokens)


def suite(text, file):
    file.write_text(text)
    return read_suite(file)


def servers(text, file):
    found = McpCatalogue()
    found.add(entries_in(file, text.encode()), file, file.parent)
    return found.servers


def variant_file(name):
    return lambda text, _: variant_files.differences({name: text})


def skill(text, _):
    return entry.parse(text.encode(), "name")


CONFIG = """model = "openai/x"\nbase_url = "http://localhost:80/v1"\nmax_time = "1h30m"
max_memory = "8G"\nmax_steps = 3\nmax_cost = 1.5\nallow_command = ["git push"]\nmode = "ask"
prices = {x = [1, 2]}\ntrain_objectives = ["hints"]\n[profiles.big]\nmax_memory = "1G"\n"""
TASK = {"id": "a", "prompt": "Add", "check": "true", "files": {"a/b": "1"}, "origin": "here"}
SERVERS = {"a": {"command": "x", "args": ["1"], "env": {"A": "b"}, "disabled": False}}
SERVERS["b"] = {"type": "http", "url": "http://localhost", "headers": {"A": "b"}}
SKILL = """---\nname: name\ndescription: "When to."\nmetadata:\n  prime-origin: learned
  prime-status: proven\n---\n\nAdd up.\n\n## Example\n\nAdd\n\n```python\ndone(1)\n```\n"""
CALENDAR = """BEGIN:VCALENDAR\nBEGIN:VEVENT\nUID:1\nDTSTART;TZID=Europe/Oslo:20260301T100000
DURATION:PT1H\nRRULE:FREQ=DAILY;COUNT=5\nEXDATE:20260303T090000Z\nEND:VEVENT\nEND:VCALENDAR"""
PARSERS = {
    "config": (CONFIG, lambda text, file: settings.parse(file, text.encode())),
    "suite": (f"{json.dumps(TASK)}\n{json.dumps(TASK | {'id': 'b', 'day': '1'})}", suite),
    "servers": (json.dumps({"mcpServers": SERVERS}), servers),
    "skill": (SKILL, skill),
    "settings": ('temperature = 0.5\nabsorbed = ["a"]\n', variant_file("settings.toml")),
    "examples": ('[[example]]\ntask = "A"\ncode = "b"\n', variant_file("demonstrations.toml")),
    "code": ("def check(task, answer=1):\n    return None\n", variant_file("harness.py")),
    "message": ('/review "a b" c @notes.txt d.png', lambda text, file: compose(text, file.parent)),
    "picture": ("See @file.png", lambda text, file: compose(text, file.parent)),
    "cron": ("0 9 1-15 */2 MON-FRI", lambda text, _: next_time(text, "UTC", NOW.timestamp())),
    "hours": ("23:00-07:00, 1pm to 2.30pm", lambda text, _: read_hours(text)),
    "calendar": (CALENDAR, lambda text, _: busy_spans(text.encode(), NOW)),
}


@pytest.mark.parametrize("name", PARSERS)
def test_damaged_text_is_read_or_explained(name, tmp_path):
    from PIL import Image

    Image.new("RGB", (1, 1)).save(tmp_path / "file.png")
    (good, read), random, faults = PARSERS[name], Random(0), {}
    assert read(good, tmp_path / "file")
    for _ in range(ROUNDS):
        text = well_formed(damaged(good, random))
        try:
            with contextlib.suppress(UsageError, SuiteError, entry.SkillError, TrainerError):
                read(text, tmp_path / "file")
        except Exception as error:  # noqa: BLE001 - each kind is reported
            faults[f"{type(error).__name__}: {error}"[:40]] = text
    assert not faults, "\n".join(f"{fault} <- {text!r}" for fault, text in faults.items())
