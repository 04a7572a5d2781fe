"""Measure whether a search finds a better harness for a real model, beside a default dspy.GEPA.

Skills are off, and the agent's own model proposes for both. A missed target exits with 1.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from prime.agent.prompts import root_files
from prime.evaluation.outcome_cache import OutcomeCache
from prime.evaluation.runner import RolloutRunner
from prime.runtime.runtime import Runtime
from prime.variants.evidence import transcript
from prime_archive.operators.teacher import Wait, in_thread
from prime_archive.statistics import paired_gain
from prime_archive.suites import load_suite
from prime_archive.tasks import Outcome, Task
from prime_archive.variant import ROOT, Variant

TARGET = 0.15
JOBS = 2
HINTED_RETRIES = 8  # The published figures were measured with so many.
PROMPT = "system-short.md"


class Peer:
    """A peer runs Prime's own rollouts for another optimiser."""

    def __init__(self, runner: RolloutRunner) -> None:
        self.runner = runner
        self._cache = OutcomeCache(runner)

    async def outcome(self, variant: Variant, task: Task) -> Outcome:
        if not (outcomes := self._cache.get(variant, [task])):
            rollout = self.runner.rollout(variant, [task])
            outcomes = [each async for each in self.runner.run(rollout)]
            self._cache.put(variant, [task], outcomes[0])
        return outcomes[0]

    async def scores(self, variant: Variant, tasks: list[Task]) -> list[float]:
        places = asyncio.Semaphore(JOBS)

        async def score(task: Task) -> float:
            async with places:
                outcome = await self.outcome(variant, task)
            if outcome.score is None:
                sys.exit(f"{task.id} could not be tried: {outcome.feedback}")
            return outcome.score

        return await asyncio.gather(*map(score, tasks))

    def with_prompt(self, text: str) -> Variant:
        text += "" if "$how" in text else "\n$how"  # as Prime does for its own proposals
        return self.runner.runtime.archive.derive(ROOT, {PROMPT: text}, "From dspy.GEPA.", "gepa")

    def plain_gepa(self, rollouts: int, wait: Wait) -> Variant:
        """Have dspy.GEPA tune the same agent's system prompt, on the same tasks and feedback."""
        import dspy

        by_prompt, peer = {task.prompt: task for task in self.runner.suite.tasks}, self

        class Agent(dspy.Module):
            def __init__(self) -> None:
                signature = dspy.Signature("task -> work", root_files()[PROMPT].strip())
                self.act = dspy.Predict(signature)

            def forward(self, task: str) -> dspy.Prediction:
                variant = peer.with_prompt(self.act.signature.instructions)
                outcome = wait(peer.outcome(variant, by_prompt[task]))
                work = dspy.Prediction(
                    work="\n".join(transcript(peer.runner.runtime.store, outcome)[1:])
                )
                if dspy.settings.trace is not None:
                    dspy.settings.trace.append((self.act, {"task": task}, work))
                return dspy.Prediction(outcome=outcome)

        def metric(example, prediction, *_):
            outcome, answer = prediction.outcome, by_prompt[example.task].answer
            feedback = f"Expected answer: {answer}. " * bool(answer) + outcome.feedback
            return dspy.Prediction(score=outcome.score or 0, feedback=feedback)

        def examples(split: str) -> list:
            tasks = [task for task in self.runner.suite.tasks if task.split == split]
            return [dspy.Example(task=task.prompt).with_inputs("task") for task in tasks]

        name, url = (
            self.runner.settings.model.partition("/")[2],
            self.runner.settings.base_url.removesuffix("/v1"),
        )
        reflection = dspy.LM(
            f"openai/{name}", api_base=f"{url}/v1", api_key="none", max_tokens=400, cache=False
        )
        optimiser = dspy.GEPA(
            lambda gold, pred, trace=None, name=None, own=None: metric(gold, pred),
            max_metric_calls=rollouts,
            reflection_lm=reflection,
            num_threads=JOBS,
        )
        best = optimiser.compile(Agent(), trainset=examples("train"), valset=examples("dev"))
        return self.with_prompt(best.act.signature.instructions)


async def compare(report: dict) -> int:
    suite = load_suite("house")
    sealed = [task for task in suite.tasks if task.split == "test"]
    searched = report["rollouts"] - 2 * report["gate"]["tasks"]
    with Runtime(flags={"variant": "root"}) as runtime:
        peer = Peer(RolloutRunner(runtime, suite, lambda _: None))
        async with peer.runner.connected():
            found = {"prime evolve": runtime.archive.find(report["finalist"])}
            found["dspy.GEPA"] = await in_thread(lambda wait: peer.plain_gepa(searched, wait))
            root = await peer.scores(ROOT, sealed)
            runs = {name: await peer.scores(variant, sealed) for name, variant in found.items()}
    print(f"The root scores {fmean(root):.0%}. Each search had {searched} rollouts.")
    for name, scores in runs.items():
        points = "{:+.0f} points (95%: {:.0f} to {:.0f})"
        gain = points.format(*(100 * each for each in paired_gain(root, scores)))
        print(f"{name}: {fmean(scores):.0%} of {len(sealed)}, {gain}, with {found[name].name}.")
    gain, least, _ = paired_gain(root, runs["prime evolve"])
    return int(not (report["promoted"] and gain >= TARGET and least > 0))


def main(options: argparse.Namespace, home: Path) -> int:
    settings = {"HOME": home, "MODEL": options.model, "BASE_URL": options.base_url, "SKILLS": False}
    settings |= {"TEMPERATURE": 0, "MAX_REPLY_TOKENS": 120, "MAX_STEPS": 2, "CELL_TIMEOUT": 10}
    settings["HINTED_RETRIES"] = HINTED_RETRIES
    os.environ |= {f"PRIME_{name}": str(value) for name, value in settings.items()}
    if not (kept := home / "report.json").exists():
        command = [sys.executable, "-P", "-m", "prime", "evolve", "house", "--json", "--seed=0"]
        command += [f"--max-rollouts={options.rollouts}", f"--jobs={JOBS}"]
        kept.write_bytes(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    report = json.loads(kept.read_bytes())
    print("| Operator | Tries | Proposed | Improved | Rollouts | Points |\n|" + "---|" * 6)
    for name, each in report["operators"].items():
        counts = " | ".join(str(each[key]) for key in ("tries", "proposed", "improved", "rollouts"))
        print(f"| {name} | {counts} | {100 * each['gain']:+.0f} |", flush=True)
    return asyncio.run(compare(report)) if report["verdict"] else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="such as ollama/NAME")
    parser.add_argument("--base-url", required=True)
    parser.add_argument("--rollouts", type=int, default=500)
    parser.add_argument("--home", type=Path, help="to keep the archive in, and to resume from")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        sys.exit(main(arguments, arguments.home or Path(temporary)))
