"""This module runs a team on a real server with real workers."""

import json
import os
import subprocess

from prime.core.home import Home
from prime.store.database import Database
from prime.store.store import Store
from support.harness import PRIME, wait_until
from support.model_server import Code


def obey(request):
    """A scripted model that runs each message as a cell, and answers with its output."""
    last = request["messages"][-1]
    if last["role"] == "tool":
        return last["content"]
    return Code(last["content"].split("\n\n[")[0].rpartition("]\n\n")[2])


class Team:
    """The team has three people: ada and ben are in @data, and cy is in no group."""

    def __init__(self, harness, url):
        self.harness = harness
        Home.find().create()
        self.store = Store(Database(Home.find().data, url))
        people, self.tokens = self.store.people, {}
        for name in ("ada", "ben", "cy"):
            people.save(name)
            self.tokens[name] = people.issue(name, "")[1]
        people.save_group("@data")
        people.join("@data", "ada")
        people.join("@data", "ben")
        harness.server.answer = obey

    def open(self, workers=1, **variables):
        self.workers = [self.worker(**variables) for _ in range(workers)]
        self.served = self.harness.serve(**variables)
        self.http = {name: self.served.client(token) for name, token in self.tokens.items()}

    def worker(self, jobs=4, **variables):
        command = [*PRIME, "worker", f"--jobs={jobs}"]
        process = subprocess.Popen(command, cwd=self.harness.workspace, env=os.environ | variables)
        self.harness.processes.append(process)
        return process

    def start(self, person, task=None, **options):
        response = self.http[person].post("/v1/sessions", json={"task": task, **options})
        assert response.status_code == 201, response.text
        return response.json()["id"]

    def endings(self, session):
        return [record.event for record in self.store.read(session, "turn_ended")]

    def say(self, person, session, code):
        """Returns how that turn ended."""
        before = len(self.endings(session))
        response = self.http[person].post(f"/v1/sessions/{session}/messages", json={"text": code})
        assert response.status_code == 202, response.text
        return wait_until(lambda: self.endings(session)[before:], 90)[0]

    def attempts(self, person, session, **expressions):
        """What each gives in a cell, or the error that it raises."""
        code = (
            "import json, os, pathlib, subprocess\n"
            "def attempt(code):\n"
            "    try: return str(eval(code))\n"
            "    except Exception as error: return f'! {error}'\n"
            f"done(json.dumps({{name: attempt(code) for name, code in {expressions!r}.items()}}))"
        )
        ending = self.say(person, session, code)
        assert ending.status == "done", ending
        return json.loads(ending.answer)

    def close(self):
        self.store.database.close()
