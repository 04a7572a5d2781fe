"""The pipeline learns from a session's new events. Data passes through these stages in order:

1. `episode` reads the log as episodes.
2. `judge` scores their steps, which gives the trainer its rewards.
3. `probation` updates the record of each skill that was recalled.
4. `judge` finds hints: corrections, failed checks, and ways that took several tries.
5. `retries` verifies a hint by doing the task again, which gives an example.
6. `skill_writer` puts the hint and the example into a skill.
"""

import hashlib
from dataclasses import dataclass

from msgspec.structs import replace

from prime.agent.history import kept_spans
from prime.core.text import clip
from prime.learning import heuristics, judge, probation
from prime.learning.episode import Episode, read_episodes
from prime.learning.models import LearningModels
from prime.learning.retries import Replay, hinted_retry, retry_count
from prime.learning.skill_writer import SkillWriter
from prime.library.editor import LibraryEditor
from prime.library.library import Library
from prime.sessions.trial_options import Trial
from prime.store.lessons import Hint
from prime.store.store import PROXY
from prime_skills.entry import SkillExample
from prime_skills.synthesis import Lesson

_EXAMPLE_CHARACTERS = 2000
_SKILLS_REPLAYED = 2  # for each episode
_MAX_REPLAYS = 8  # for one skill. If they decide nothing, it does little either way.
_TURNS_BACK = 10  # endings, of which a turn that was resumed has several
_SOURCES = {"user": "You said", "check": "A check failed", "effort": "It took several tries"}


@dataclass(frozen=True)
class _Context:
    library: Library
    editor: LibraryEditor
    models: LearningModels
    replay: Replay


async def learn_from(
    session: str, library: Library, models: LearningModels, replay: Replay
) -> None:
    """Run all stages. It is safe to cut off and run again, as nothing is counted twice."""
    store = library.store
    info = store.find(session)
    after = max(store.lessons.studied(session), info.fork_point or 0)
    last = next((record.number for record in store.read(session, limit=-1)), 0)
    editor = LibraryEditor(library, "learning", session, trusts_wishes=info.purpose != PROXY)
    context = _Context(library, editor, models, replay)
    for episode in _read(library, session, after, last):
        if episode.last <= after:
            continue
        if not library.project:  # A suite's prompts are not the user's wishes.
            episode.signals = [each for each in episode.signals if each.kind == "check"]
        votes = await _score(context, episode, after)
        if episode.ended > after:
            await _update_probation(context, episode)
        for finding in await judge.findings(models, episode, after, votes):
            await _learn(context, episode, finding)
    store.lessons.mark_studied(session, last)


def _read(library: Library, session: str, after: int = 0, until: int = 2**31 - 1) -> list[Episode]:
    """Read from a little before `after`, as a new message judges the turn that came before it."""
    read = library.store.read
    endings = read(session, "turn_ended", until=after, limit=-_TURNS_BACK)
    start = endings[0].number if len(endings) == _TURNS_BACK else 0
    spans = kept_spans(read(session, "rewound"), until)
    records = [r for since, to in spans for r in read(session, after=max(since, start), until=to)]
    # What was said before a session was shared is not for its new audience's library.
    for share in library.store.audit.latest(1, subject=session, action="share"):
        records = [record for record in records if record.time > share.time]
    return read_episodes(records, library.redact)


async def _score(context: _Context, episode: Episode, after: int) -> dict[int, int]:
    """Have the judge vote on the new steps, store the reward, and return all votes by step."""
    lessons = context.library.store.lessons
    votes = lessons.votes(episode.session, episode.number)
    votes |= await judge.vote(context.models, episode, after)
    generation = next((recall.generation for recall in episode.recalls), None)
    lessons.reward(episode.session, episode.number, generation, episode.outcome, votes)
    return votes


async def _update_probation(context: _Context, episode: Episode) -> None:
    probation.note_uses(context.library, episode)
    await _replay_without_skills(context, episode)
    probation.review(context.editor, episode)


async def _replay_without_skills(context: _Context, episode: Episode) -> None:
    """Do the task again without each skill on probation that it began with, to compare."""
    library = context.library
    if not (episode.recalls and episode.checks) or episode.recalls[0].drawn:
        return
    for stored in probation.on_trial(library, episode, episode.recalls[0].used)[:_SKILLS_REPLAYED]:
        place = str(stored.place)
        if library.record(place).tried_without >= _MAX_REPLAYS or not context.models.can_spend():
            continue
        if replayed := await context.replay(episode, Trial(without=[place])):
            _, score = replayed
            library.store.lessons.note_use(place, episode.key, True, episode.checks[0])
            library.store.lessons.note_use(place, episode.key, False, score == 1)


async def _learn(context: _Context, episode: Episode, finding: judge.Finding) -> None:
    """Keep a finding as a hint, verify it if that can be done, and write it into a skill."""
    lessons = context.library.store.lessons
    is_wish = finding.source == "user"
    scope = heuristics.scope_of(finding.text) if is_wish else "project"
    folder = context.library.own_folder("skill", scope)
    # A wish counts each time that it is made, as it may undo one that came between.
    occasion = (episode.session, finding.event) if is_wish else episode.digest
    key = hashlib.sha256(repr([folder.folder, occasion, finding.text]).encode()).hexdigest()[:24]
    if lessons.hints(id=key):
        return
    hint = Hint(key, episode.session, episode.number, finding.source, finding.text, episode.digest)
    example = None
    if finding.source == "check" and episode.ending and episode.outcome != 1:
        hint, example = await _verify(context, episode, hint)
    if finding.is_output:
        hint = replace(hint, text="")
    lesson = Lesson(hint.text, episode.task, is_wish, example, finding.lasting)
    writer = SkillWriter(context.editor, context.models)
    if (lesson.hint or example) and (is_wish or not writer.was_refused(folder, lesson)):
        why = f"{_SOURCES[finding.source]}, on the task: {clip(episode.task, 300)}"
        if hint.retry:
            why += f"\nWith the hint, a retry passed in session {hint.retry}."
        hint = replace(hint, skill=await writer.write(folder, lesson, why))
    lessons.keep(hint)


async def _verify(
    context: _Context, episode: Episode, hint: Hint
) -> tuple[Hint, SkillExample | None]:
    """Retry the task with the hint. The first retry that passes becomes an example."""
    models = context.models
    is_small = models.can_spend() and (await models.model()).profile.small
    for number in range(1, retry_count(context.library.settings, is_small=is_small) + 1):
        trial = hinted_retry(
            number, episode.task, failed_code=episode.solution, hint=hint.text, is_small=is_small
        )
        if not (models.can_spend() and (replayed := await context.replay(episode, trial))):
            break
        session, score = replayed
        hint = replace(hint, tries=number)
        if score == 1:
            code = _read(context.library, session)[-1].solution
            fits = code and len(code + episode.task) <= _EXAMPLE_CHARACTERS
            return replace(hint, retry=session), SkillExample(episode.task, code) if fits else None
    return hint, None
