"""The log's side of a proxied request: find its session, recall for it, and write it down."""

import json
import secrets
import threading
from collections import OrderedDict
from dataclasses import dataclass, field

from prime.agent.state import AgentState
from prime.core import events as e
from prime.core.pictures import pictures_in
from prime.learning import heuristics
from prime.library.recall import WINDOW_SHARE
from prime.models.base import ModelRequest
from prime.models.chunks import Completion
from prime.server.proxy.conversation import ProxiedConversation, digest_of, extend
from prime.server.proxy.dialect import call_of
from prime.server.proxy.transcript import ProxyTranscript
from prime.server.proxy.upstream import Upstream
from prime.store.inbox import title_of
from prime.store.proxy_exchanges import ExchangeNote
from prime.store.store import PROXY, Store

_SOUGHT = 100  # of a request's last messages, at one of which an earlier exchange may have ended
_CUE_CHARACTERS = 1000
_KEPT_SAMPLES = 64  # sessions. Another's next sample holds its whole prompt


@dataclass
class LogPosition:
    """Where a request stands."""

    session: str = field(default_factory=lambda: secrets.token_hex(6))
    known: int = 0  # so many of its messages are in the session
    notes: dict[str, ExchangeNote] = field(
        default_factory=dict
    )  # of earlier exchanges, by their digests
    recalled: e.Recalled | None = None
    note: ExchangeNote | None = None  # of this one
    is_held: bool | None = None  # by this request. False once it has ended

    @property
    def all_notes(self) -> list[ExchangeNote]:
        return [*self.notes.values(), *filter(None, [self.note])]


class ProxyRecorder:
    """Its methods block. One thread does all the writing."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._busy: set[str] = set()  # sessions that a request is going on with
        self._choosing = threading.Lock()
        self._tokens: OrderedDict[tuple[str, int], list[int]] = OrderedDict()  # by session and step

    def find(
        self, conversation: ProxiedConversation, upstream: Upstream, place: LogPosition
    ) -> None:
        """A client may drop a reply, and go on from its request. A named one may repeat that."""
        said, exchanges = conversation.messages, self._store.exchanges
        depths = {digest: depth for depth, digest in enumerate(conversation.digests)}
        roles = [each["role"] for each in said] + ([""] if conversation.name else [])
        sought = {
            conversation.digests[at]: roles[at] != "assistant" or roles[at - 1] == "assistant"
            for at in range(1, len(roles))[-_SOUGHT:]
        }
        with self._choosing:
            if place.is_held is False:  # it has gone on without
                return
            if conversation.name:
                place.session = digest_of([upstream.person, conversation.name])[:12]
            opening = digest_of(conversation.opening)
            if match := exchanges.nearest(sought, opening, self._busy) if sought else None:
                notes = exchanges.notes(match.session)
                place.notes = {digest: note for digest, note in notes.items() if digest in depths}
                if match.is_free:
                    place.session, place.known = match.session, depths[match.digest]
            if not conversation.is_side:
                self._busy.add(place.session)
                place.is_held = True

    def recall(
        self, conversation: ProxiedConversation, upstream: Upstream, place: LogPosition
    ) -> None:
        new = range(max(conversation.answered, place.known), len(conversation.messages))
        asked = [at for at in new if conversation.messages[at]["role"] == "user"]
        asked = [at for at in asked if conversation.words(at)[0]]
        if conversation.is_side or not asked:
            return
        settings, state, at = upstream.settings, AgentState(), asked[-1]
        if not settings.skills:
            place.recalled = e.Recalled(self._store.changes.generation())
            return
        state.in_view = {each for note in place.notes.values() for each in note.used}
        window = upstream.model.profile.window or settings.context_ceiling
        tokens = min(settings.recall_tokens, window // WINDOW_SHARE)
        cue = conversation.words(at)[0][:_CUE_CHARACTERS]
        place.recalled = recalled = upstream.recall(cue, state, tokens, as_examples=False)
        place.note = ExchangeNote(at, recalled.text, recalled.used) if recalled.text else None

    def leave(self, place: LogPosition) -> None:
        with self._choosing:
            if place.is_held:
                self._busy.discard(place.session)
            place.is_held = False

    def write(
        self,
        conversation: ProxiedConversation,
        upstream: Upstream,
        place: LogPosition,
        request: ModelRequest,
        completion: Completion,
    ) -> bool:
        """In one commit. Returns whether the user seems to have corrected the agent."""
        store, session, model = self._store, place.session, upstream.model
        calls = [call_of(call) for call in completion.calls if call.name]
        reply = {"role": "assistant", "content": completion.text, "tool_calls": calls}
        reply["reasoning_content"] = completion.reasoning
        start = max(conversation.answered, place.known)
        with store.together():
            is_new = not store.exists(session)
            if is_new:
                upstream.begin(session, PROXY)
            log = store.claim(session)
            transcript, past = self._past(conversation, upstream, place, request, is_new)
            new = list(transcript.said(conversation, start, len(conversation.messages)))
            events = [*past, *new, *filter(None, [place.recalled])]
            events += transcript.replied(reply, model.name, completion.finish in (None, "length"))
            events.append(model.spent(request, completion, "step"))
            earlier = self._tokens.pop((session, transcript.step - 1), [])
            masking = upstream.recall.library.secrets
            masking.refresh()
            sample = model.sample(request, completion, earlier)
            # Its ids would spell out any secret that the request held.
            text = sample and json.dumps([request.messages, reply], ensure_ascii=False)
            has_secret = text and masking.mask(text) != text
            if sample and not (has_secret or any(map(pictures_in, conversation.messages))):
                events.append(sample)
            ends = conversation.is_done or not (calls and completion.finish)
            cut = e.TurnEnded("interrupted", reason="The reply was cut short.")
            events += [e.TurnEnded("done", completion.text) if completion.finish else cut] * ends
            masked = [masking.masked(each, replies=True, refresh=False) for each in events]
            records = log.append(*masked)
            said = [each.text for each in new if isinstance(each, e.UserMessage)]
            if is_new:
                # Learning passes over a history that Prime was not there for, as over a fork's.
                title = title_of(next((x.text for x in masked if isinstance(x, e.UserMessage)), ""))
                log.update(title=title, fork_point=len(past) if conversation.answered else None)
            log.update(holder=None, **({} if ends else {"status": "interrupted"}))
            self._mark(conversation, place, reply, is_new)
            if masked != events:
                store.lessons.note_secret(session, records[0].time)
            corrects = any(
                heuristics.standing_wish(text)
                or (conversation.answered and heuristics.objects(text))
                for text in said
            )
            if upstream.recall.library.has_private:
                store.lessons.note_private(session, records[0].time)
            if upstream.learns:
                store.lessons.want(session, urgent=corrects)
        if sample in events:
            self._tokens[session, transcript.step] = completion.prompt_ids + completion.ids
            if len(self._tokens) > _KEPT_SAMPLES:
                self._tokens.popitem(last=False)
        return corrects

    def _past(
        self,
        conversation: ProxiedConversation,
        upstream: Upstream,
        place: LogPosition,
        request: ModelRequest,
        is_new: bool,
    ) -> tuple[ProxyTranscript, list[e.Event]]:
        """What the log lacks of all that came before the request's new messages."""
        store, model, session = self._store, upstream.model, place.session
        opening = (
            [{"role": "system", "content": conversation.opening}] if conversation.opening else []
        )
        configured = e.Configured(
            model.name,
            opening,
            request.tools,
            "$output",
            request.sampling,
            window=model.profile.window,
            adapter=model.adapter.id if model.adapter else None,
        )
        last = {
            kind: next((record.event for record in store.read(session, kind, limit=-1)), None)
            for kind in ([] if is_new else ["replied", "configured"])
        }
        reply = last.get("replied")
        transcript = ProxyTranscript(reply if isinstance(reply, e.Replied) else None)
        masked = upstream.recall.library.secrets.masked(configured)
        past: list[e.Event] = [] if last.get("configured") == masked else [configured]
        if is_new:
            for at in range(conversation.answered):
                past += transcript.said(conversation, at, at + 1)
                notes = (note for note in place.notes.values() if note.at == at)
                past += [e.Recalled(store.changes.generation(), x.used, text=x.text) for x in notes]
        elif store.exchanges.ends_at(session, conversation.digests[place.known]):
            past += transcript.said(conversation, place.known, conversation.answered)
        else:
            past.append(transcript.rewritten(conversation))
        return transcript, past

    def _mark(
        self, conversation: ProxiedConversation, place: LogPosition, reply: e.Json, is_new: bool
    ) -> None:
        digests, depth = conversation.digests, len(conversation.messages)
        inherited = place.notes.items() if is_new else ()
        points: list[tuple[str, int, ExchangeNote | None]] = [
            (k, digests.index(k), v) for k, v in inherited
        ]
        points.append((digests[-1], depth, place.note or place.notes.get(digests[-1])))
        points.append((extend(digests[-1], reply), depth + 1, None))
        self._store.exchanges.add(place.session, digest_of(conversation.opening), points)
