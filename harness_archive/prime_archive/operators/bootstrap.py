"""DSPy's bootstrapping: keep as demonstrations the rollouts that passed, at once or on a retry."""

import contextlib
import io
from collections import Counter

import dspy
import tomlkit

from prime_archive.backend import Attempt, NoProposal, OutOfBudget
from prime_archive.operators.teacher import Teacher, Wait, in_thread
from prime_archive.rollouts import together
from prime_archive.search import SearchRound
from prime_archive.tasks import Task
from prime_archive.variant import DEMONSTRATIONS, Variant

MOST = 200  # in a variant, of which a turn is shown the nearest
_TASKS = 14  # in a round
_OF_A_FAMILY = 3
_CHARACTERS = 2000
_GREEDY = 2  # the first retries, which would only come out the same again


async def bootstrap(teacher: Teacher, retries: int, round: SearchRound) -> Variant:
    solved, own = round.state.solved, round.parent.demonstrations
    tasks = [day[0] for day in round.training]  # a day's later tasks do not stand alone
    have = Counter(task.family for task in tasks if task.id in solved and task.family)
    tasks = [t for t in tasks if t.id not in solved and have[t.family] < _OF_A_FAMILY]
    if "drawn" not in round.state.replies:  # or a resumed round would draw others
        drawn = round.random.sample(tasks, min(_TASKS, len(tasks)))
        round.state.replies["drawn"] = [task.id for task in drawn]
    tasks = [task for task in tasks if task.id in round.state.replies["drawn"]]
    jobs = round.rollouts.jobs

    def compile_(share: list[Task], wait: Wait) -> None:
        optimiser = dspy.BootstrapFewShot(
            lambda _example, prediction, _trace: prediction.passed,
            teacher_settings={"lm": dspy.BaseLM("unused")},  # which it copies for each round
            max_bootstrapped_demos=len(share),
            max_labeled_demos=0,
            max_rounds=1 + retries,
            max_errors=1,
        )
        examples = [dspy.Example(key=task.id).with_inputs("key") for task in share]
        by_id = {task.id: task for task in share}
        attempts: Counter[str] = Counter()

        def attempt(key: str) -> tuple[bool, str]:
            attempts[key] += 1
            try:
                passed, code = wait(_attempt(teacher, round, by_id[key], attempts[key] - 1))
            except OutOfBudget:  # what has passed so far still makes a child
                return False, ""
            return passed and 0 < len(code) <= _CHARACTERS - len(by_id[key].prompt), code

        class Agent(dspy.Module):  # type: ignore[misc]
            def __init__(self) -> None:
                self.solve = dspy.Predict("key -> code")

            def forward(self, key: str) -> dspy.Prediction:
                passed, code = attempt(key)
                dspy.settings.trace.append((self.solve, {"key": key}, dspy.Prediction(code=code)))
                return dspy.Prediction(passed=passed)

        for demo in optimiser.compile(Agent(), trainset=examples).solve.demos:
            solved[demo.key] = teacher.redact(by_id[demo.key].prompt), demo.code

    async def work(share: list[Task]) -> None:
        await in_thread(lambda wait: compile_(share, wait))

    # DSPy prints its progress.
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        await together(work(tasks[at::jobs]) for at in range(min(jobs, len(tasks))))
    if not (new := sorted(set(solved.values()) - set(own))):
        raise NoProposal("No new training task passed, even with its feedback.")
    tables = [
        {"task": task, "code": tomlkit.string(code, multiline="\r" not in code)}
        for task, code in [*own, *new][-MOST:]
    ]
    reason = f"It adds solved tasks as demonstrations: {len(new)}."
    changes = {DEMONSTRATIONS: tomlkit.dumps({"example": tables})}
    return round.backend.derive(round.parent, changes, reason, "bootstrap")


async def _attempt(
    teacher: Teacher, round: SearchRound, task: Task, number: int
) -> tuple[bool, str]:
    """The parent's own try, and then retries with its feedback, the first by any teacher."""
    outcome = (await round.rollouts.measure(round.parent, [[task]]))[task.id]
    if number and outcome.score is not None and outcome.score < 1:
        key = number if number <= _GREEDY else number + 100 * round.state.round
        by_teacher = teacher.name if number == 1 else ""
        retry = Attempt(key, outcome.feedback, teacher.solution(outcome), by_teacher)
        outcome = (await round.rollouts.measure(round.parent, [[task]], retry))[task.id]
    return outcome.score == 1, teacher.solution(outcome) if outcome.score == 1 else ""
