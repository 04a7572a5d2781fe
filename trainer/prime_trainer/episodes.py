"""These types describe the trainer's data, jobs and progress. None of them needs torch."""

from typing import Any

from msgspec import Struct

Json = dict[str, Any]

# These files are in a run's folder.
JOB = "job.msgpack"
STATE = "state.pt"
DIRECTIONS = "directions.pt"


class TrainerError(Exception):
    """Training cannot go on. The message names the cause and the remedy."""


class ChatContext(Struct, frozen=True):
    """A context holds the messages and tools that a chat template makes a prompt from."""

    messages: list[Json]
    tools: list[Json] = []


class Sample(Struct, frozen=True):
    """A sample is one reply of the agent. Only its `sampled` ids get gradients."""

    observed: list[int]  # all that the model saw since the sample before
    sampled: list[int]
    logprobs: list[float]
    temperature: float = 1  # that `logprobs` are at
    greedy: bool = False
    vote: int | None = None  # None if it is unscored, which is not 0
    state: str | None = None  # a digest of all that led to it, by which rollouts are compared


class Thread(Struct, frozen=True):
    """A thread holds samples whose tokens follow on from each other.

    A compaction or a subagent begins another.
    """

    samples: list[Sample]
    hinted: ChatContext | None = None  # the first one's request, with the hint in view


class TrainingEpisode(Struct, frozen=True):
    """An episode holds all that was sampled in one turn, with the turn's outcome."""

    threads: list[Thread]
    outcome: float | None = None
    group: str | None = None  # of rollouts from one start. A live turn has none
    is_fork: bool = False  # It began with the first steps of another episode of its group


class TrainingExample(Struct, frozen=True):
    """An example is a conversation with replies to learn from."""

    chat: ChatContext
    taught: list[int]  # the places of the replies to learn
    repeats: int = 1  # in a round. An episode is used once, while it is near the policy


class Recipe(Struct, frozen=True):
    """A recipe holds the objectives and hyperparameters of a job."""

    objectives: tuple[str, ...]
    rate: float
    seed: int = 0
    batch: int = 4  # examples and live turns in a step. A group of rollouts has a step of its own
    rank: int = 16  # the most that vLLM takes by default
    bits: int = 16  # of the frozen weights, or 4


class TinkerServer(Struct, frozen=True):
    """This names a server of the Tinker API, and one of its models."""

    url: str
    key: str | None  # the variable that holds it
    model: str
    patience: float  # seconds that one call may take


class TrainingJob(Struct, frozen=True):
    """A job is one round. It goes on from the weights and optimiser that the last one left."""

    checkpoint: str  # a folder. With a `server`, only its tokenizer is read, and it may be a hub id
    start: str | None  # the adapter that the run began with, which is also the teacher
    target: str
    round: int
    recipe: Recipe
    episodes: list[TrainingEpisode] = []
    examples: list[TrainingExample] = []
    logs: str | None = None  # for TensorBoard
    server: TinkerServer | None = None  # that trains in place of this machine
    rehearsals: list[TrainingExample] = []  # on which the model is to stay as it was at `start`


class ProgressPoint(Struct, frozen=True):
    """A point holds the figures that the trainer reports after a step."""

    round: int
    step: int
    steps: int
    loss: float
    reward: float | None  # the mean outcome of its episodes
    kl: float | None  # from the policy that sampled them
    tokens: int
    seconds: float
    skipped: int = 0  # rows that did not fit in memory


def common_start(one: list[int], other: list[int]) -> int:
    """Return the length of the prefix that two lists of tokens share."""
    differing = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))
