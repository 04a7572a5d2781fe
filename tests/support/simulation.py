"""This module runs the real search and gate on variants whose true quality is known."""

from random import Random

from prime_archive.backend import SearchLimits
from prime_archive.rollouts import RolloutBudget
from prime_archive.search import Search, begin
from prime_archive.splits import split
from prime_archive.tasks import Outcome, Task
from prime_archive.variant import ROOT

LABELS = ["train"] * 20 + ["dev"] * 40 + ["test"] * 100
TASKS = [Task(f"t{n}", f"Task {n}", answer="", split=label) for n, label in enumerate(LABELS)]


class Simulation:
    """Three tasks in five are a toss-up, so two equal variants disagree on 30% of all."""

    def __init__(self, seed, toss_ups=0.6):
        self.random, self.seed, self.toss_ups = Random(seed), seed, toss_ups
        self.archive, self.cache, self.seen_tasks, self.paid = [ROOT], {}, set(), []
        self.chances = {
            task.id: 0.5 if self.random.random() < toss_ups else self.random.randrange(2)
            for task in TASKS
        }

    def variants(self):
        return self.archive

    def derive(self, parent, changes, reason, operator):
        self.archive.append(parent.child(parent.files | changes, reason, operator))
        return self.archive[-1]

    def recall(self, variant, day, attempt):
        return self.cache.get((variant.digest, day[0].id))

    async def run(self, variant, day, attempt, pay):
        [task], gain = day, float(variant.files.get("gain", 0))
        chance = self.chances[task.id]
        chance += gain / self.toss_ups * (chance == 0.5)
        score = float(self.random.random() < chance)
        cost = self.random.lognormvariate(0, 0.5) * float(variant.files.get("price", 1)) / 100
        pay(cost)
        self.paid.append((variant.id, task.id))
        outcomes = [Outcome(task.id, score=score, answer=str(score), cost=cost)]
        return self.cache.setdefault((variant.digest, task.id), outcomes)

    def is_barred(self, variant):
        return False

    def mark_seen(self, days):
        self.seen_tasks |= {task.id for day in days for task in day}

    def save(self, state):
        self.state = state

    def notify(self, text):
        pass

    def proposing(self, share=1, **files):
        """An operator, of whose proposals that share has these files."""

        async def propose(round):
            changes = {"text": str(self.random.random())}
            changes |= files if self.random.random() < share else {}
            return self.derive(round.parent, changes, "", "simulated")

        return propose

    async def search(self, operator, limits=SearchLimits(500), jobs=1):  # noqa: B008
        """Returns the finalist and its verdict."""
        splits = split(TASKS, lambda task: task.id in self.seen_tasks)
        self.state = begin(ROOT, splits, int(limits.rollouts), self.seed)
        search = Search(self, TASKS, self.state, RolloutBudget(self, self.state, limits, jobs))
        finalist = await search.explore({"simulated": operator})
        return finalist, finalist and await search.decide(finalist)
