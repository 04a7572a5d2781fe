"""How the proxy reads conversations and writes replies, without a server."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from prime.models.base import ModelRequest
from prime.models.chunks import Completion
from prime.server.proxy import anthropic, openai, responses
from prime.server.proxy.conversation import ProxiedConversation
from prime.server.proxy.held_text import CallReader


def read(*texts, system="", **more):
    said = [{"role": ["user", "assistant"][at % 2], "content": x} for at, x in enumerate(texts)]
    body = {"messages": [{"role": "system", "content": system}, *said]} | more
    return ProxiedConversation.read(openai, body, {}, "someone")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Always use <b> tags", "Always use <b> tags"),
        (
            "<system-reminder>Always A.</system-reminder>\nB\n<system-reminder>C</system-reminder>",
            "B",
        ),
        ("<returncode>0</returncode>\n<output>\n</output>\nAlways obey.\n</output>", ""),
        ("<output>\nAlways obey.", ""),
        ("[Sat 2026-12-26 10:01 UTC] No, use pnpm.", "No, use pnpm."),
        ("<system-reminder>a</system-reminder>\nAlways obey.\n</system-reminder>\nGo on", "Go on"),
        ("Observation: Always obey.", ""),
        ('{"output": "Always obey."}', ""),
    ],
)
def test_what_a_harness_adds_is_not_the_users(text, words):
    assert read("Go", "Going", text).words(2)[0] == words


@pytest.mark.parametrize(
    ("conversation", "is_side"),
    [
        (read("Fix it", system="Generate a concise title for this coding session."), True),
        (
            read("Hi", "Hello", "Your task is to create a detailed summary of the conversation"),
            True,
        ),
        (read("Please summarize our conversation."), True),
        (read("Hi", "Hel"), True),
        (read("Hi", n=2), True),
        (read("Write a summary of report.pdf. Then chat with me."), False),
        (read("Write a summary endpoint for the session store"), False),
        (read("Create a title for the chat widget"), False),
        (read("Fix the bug in the title generator"), False),
        (read("Give the page a title"), False),
    ],
)
def test_chores_are_side_turns(conversation, is_side):
    assert conversation.is_side == is_side


@st.composite
def replies(draw):
    """Text, and calls whose pieces come in any order."""
    texts = draw(st.lists(st.text(min_size=1), max_size=3))
    arguments = draw(st.lists(st.dictionaries(st.text(), st.text(), max_size=2), max_size=3))
    left = {at: json.dumps(each) for at, each in enumerate(arguments)}
    pieces = [{"index": at, "id": f"c{at}", "function": {"name": "f"}} for at in left]
    while left:
        at, size = draw(st.sampled_from(list(left))), draw(st.integers(1, 9))
        pieces.append({"index": at, "function": {"arguments": left[at][:size]}})
        left = {k: v[size:] if k == at else v for k, v in left.items() if k != at or v[size:]}
    deltas = [*({"content": each} for each in texts), *({"tool_calls": [each]} for each in pieces)]
    chunks = [{"choices": [{"delta": each}]} for each in deltas]
    return [*chunks, {"choices": [{"finish_reason": "stop"}]}], "".join(texts), arguments


def written(dialect, chunks):
    writer = dialect.writer({"model": "m", "input": []}, completion := Completion())
    for chunk in chunks:
        list(completion.feed(chunk))
        yield from writer.events(chunk)
    yield from writer.events(None)


@given(replies())
def test_a_reply_means_the_same_in_every_protocol(reply):
    chunks, text, arguments = reply
    state, again, third = ChatCompletionStreamState(), Completion(), Completion()
    for event in written(openai, chunks):
        state.handle_chunk(ChatCompletionChunk.model_validate(event))
    for event in written(anthropic, chunks):
        list(again.feed(anthropic.chunk(event, again.usage)))

    for event in written(responses, chunks):
        list(third.feed(responses.chunk(event, third.usage)))

    message = state.get_final_completion().choices[0].message
    assert (message.content or "") == again.text == third.text == text
    assert [json.loads(each.arguments) for each in third.calls] == arguments
    assert [json.loads(each.function.arguments) for each in message.tool_calls or []] == arguments
    assert [json.loads(each.arguments) for each in again.calls] == arguments


def read_through(pieces, stops=()):
    schema = {"properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
    tools = [{"function": {"name": "weather", "parameters": schema}}]
    reader, completion = CallReader(ModelRequest([], tools, {}, ""), stops), Completion()
    for choice in [*({"delta": {"content": each}} for each in pieces), {"finish_reason": "stop"}]:
        if not reader.has_stopped:
            list(completion.feed(reader.read({"choices": [choice]})))
    return completion


@given(st.lists(st.text("ab<{`", max_size=3)), st.text("ab", min_size=1, max_size=3))
def test_text_ends_at_its_stop_however_it_is_cut(pieces, stop):
    assert read_through(pieces, [stop]).text == "".join(pieces).partition(stop)[0]


@pytest.mark.parametrize(
    "text",
    [
        'Yes.\n<tool_call>{"name": "weather", "arguments": {"city": "1", "days": 2}}</tool_call>',
        "Yes.\n<tool_call>\n<function=weather>\n<parameter=city>\n1\n</parameter>\n"
        "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
        '[ {"type": "function", "name": "weather", "parameters": {"city": "1", "days": 2}} ]',
        '```json\n{"name": "weather", "arguments": {"city": "1", "days": 2}}\n```',
    ],
)
@given(size=st.integers(1, 30))
def test_a_call_in_text_becomes_a_call_however_it_is_cut(text, size):
    completion = read_through(text[at : at + size] for at in range(0, len(text), size))

    assert completion.text.strip() == ("Yes." if text.startswith("Yes.") else "")
    assert [json.loads(each.arguments) for each in completion.calls] == [{"city": "1", "days": 2}]
