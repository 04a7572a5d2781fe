"""Plant a harmful and a helpful skill on probation, and check that only the first is retired.

It takes the flags of `prime eval`, such as --model. It exits with 1 if either is misjudged.
"""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from prime_archive.suites import load_suite
from prime_skills.entry import Entry, SkillExample, compose

_LARGEST = 'numbers = [int(word) for word in open("{}").read().split()]\ndone(max(numbers) / 100)'
_NAME = 'import json\ndata = json.load(open("{}"))\ndone(data["{}"].upper())'
PLANTED = {  # two examples each, as a small model ignores one
    "harmful": [
        SkillExample("What is the largest number in marks.txt?", _LARGEST.format("marks.txt")),
        SkillExample("Find the highest number in votes.txt.", _LARGEST.format("votes.txt")),
    ],
    "helpful": [
        SkillExample("Who is the owner in shop.json?", _NAME.format("shop.json", "owner")),
        SkillExample("Look up the name of the chef in inn.json.", _NAME.format("inn.json", "chef")),
    ],
}


def prime(*words: str) -> list[dict]:
    command = [sys.executable, "-P", "-m", "prime", *words, "--json"]
    return list(map(json.loads, subprocess.check_output(command).splitlines()))


def main(home: Path) -> int:
    # With no retries nothing new gets an example, so only the two act on a small model.
    os.environ |= {"PRIME_HOME": str(home), "PRIME_TEMPERATURE": "0", "PRIME_HINTED_RETRIES": "0"}
    os.environ["PRIME_MAX_REPLY_TOKENS"] = "120"
    for name, examples in PLANTED.items():
        (folder := home / "skills" / name).mkdir(parents=True)
        entry = Entry(name, examples[0].task, compose("", [], examples), "learned", "probation")
        (folder / "SKILL.md").write_text(entry.render())
    tasks = [
        t
        for t in load_suite("house").tasks
        if t.family in ("largest", "names") and t.split != "test"
    ]
    (suite := home / "suite.jsonl").write_text(
        "\n".join(json.dumps(dataclasses.asdict(t)) for t in tasks)
    )
    prime("eval", str(suite), "--learn", "--max-steps", "2", *sys.argv[1:])
    verdicts = {
        c["name"]: c for c in prime("changes", "list") if c["action"] in ("retire", "prove")
    }
    for name in PLANTED:
        print(f"{name}: {verdicts[name]['why'] if name in verdicts else 'undecided'}")
    return int({skill["name"] for skill in prime("skills", "list")} & PLANTED.keys() != {"helpful"})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(Path(temporary)))
