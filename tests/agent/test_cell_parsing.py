"""Finding the cell in a reply, and building a reply from its chunks."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prime.agent.cell_parsing import read_reply
from prime.agent.prompts import fence
from prime.models.chunks import Completion
from support.model_server import call, deltas

TICKS = "```"


def parse(*pieces, finish="stop", fences_run=True):
    completion = Completion()
    for chunk in deltas(*pieces, finish=finish).events[:-1]:
        list(completion.feed(chunk))
    completion.close()
    return read_reply("m", completion, fences_run=fences_run)


def runnable(reply):
    return [cell.code for cell in reply.cells if not cell.problem]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("```py\na\n```", "a"),
        ("```ipython\na\n```", "a"),
        ("So:\r\n``` Python\r\na\r\nb\r\n```\r\n", "a\nb"),
        ("Let me look: ```python\na\n```", "a"),
        ("1. First\n   ```python\n   if a:\n       b\n   ```", "if a:\n    b"),
        ("<think>\n```python\nno\n```\n</think>\n```python\nyes\n```", "yes"),
        ("```python\nno\n```\n</think>\n\n```python\nyes\n```", "yes"),
        ("Well. <think>\n```python\nno\n```\n</think>\n```python\nyes\n```", "yes"),
        ("<think>\n```python\nno\n```", None),
        ("```python\nx.split('</think> ')\n```", "x.split('</think> ')"),
        ('```python\ns = """\n```sh\nls\n```\n"""\n```', 's = """\n```sh\nls\n```\n"""'),
        ("```python\ns = '''\n```\n'''  # it's \"\"\"\n```", "s = '''\n```\n'''  # it's \"\"\""),
        ("```python\n%%writefile a\n```sh\nit's\n```\n```", "%%writefile a\n```sh\nit's\n```"),
        ("```python\nfirst\n```\nOutput: 3\n```python\nsecond\n```", "first"),
        ("````markdown\n```python\nno\n```\n````", None),
        ("```json\n{}\n```\n```python\nyes\n```", "yes"),
        ("```\nno\n```", None),
        ("```python\nhalf(", None),
    ],
)
def test_only_what_was_meant_runs(text, expected):
    assert runnable(parse({"content": text})) == ([expected] if expected else [])


def test_a_thought_is_no_part_of_the_answer():
    reply = parse({"content": "<think>Hm.</think>\nIt is `</think>`."})

    assert (reply.reasoning, reply.text) == ("Hm.", "It is `</think>`.")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('{"code": "a\nb"}', "a\nb"),
        (r'{"code": "re.compile(r\"\d\\\\\")"}', r're.compile(r"\d\\")'),
        ("{'code': 'a'}", "a"),
        ('{"code": "a",}', "a"),
        ('{"code": "a"}}', "a"),
        (json.dumps('{"code": "a"}'), "a"),
        ('{"source": "a"}', "a"),
        ({"code": "a"}, "a"),
        ('{"code": "print("a")"}', None),
        ('{"code": "d = {1: "}; rest"}', None),
        ('{"code": 3}', None),
        ("{}", None),
        ("[" * 100_000, None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_broken_arguments_are_repaired_or_refused(arguments, expected):
    assert runnable(parse(call(arguments))) == ([expected] if expected else [])


def pieces(*parts):
    return [
        {"tool_calls": [{**fields, "function": {"name": name, "arguments": arguments}}]}
        for fields, name, arguments in parts
    ]


A, B = '{"code": "a"}', '{"code": "b"}'
FIRST, SECOND = {"index": 0}, {"index": 1}


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ([({}, "python", A[:5]), ({}, None, A[5:])], "a"),
        ([({}, "python", A[:5]), ({}, "python", A[5:])], "a"),
        ([({"id": "x"}, "python", A[:5]), ({"id": "x"}, "python", A[5:])], "a"),
        ([({"id": "x"}, "python", A[:5]), ({"id": "y"}, None, A[5:])], "a"),
        ([({}, "python", A), ({}, "python", B)], "ab"),
        ([(FIRST | {"id": "x"}, "python", A), (FIRST | {"id": "y"}, "python", B)], "ab"),
        ([(FIRST | {"id": "x"}, "python", A), (SECOND | {"id": "x"}, "python", B)], "ab"),
        ([(FIRST, "python", ""), (SECOND, "python", B), (FIRST, None, A)], "ab"),
    ],
)
def test_calls_are_put_together_whatever_their_ids(parts, expected):
    reply = parse(*pieces(*parts))

    assert runnable(reply) == list(expected)
    assert len({cell.id for cell in reply.cells} - {""}) == len(expected)


strings = st.text("a`'\"#\\\n {}", max_size=12)
statements = strings.map(lambda text: f"x = {text!r}") | st.just(f'y = """\n{TICKS}\n"""')
programs = st.lists(statements, min_size=1, max_size=4).map("\n".join)


@given(programs, st.data())
def test_a_reply_cut_anywhere_runs_its_whole_cell_or_nothing(code, data):
    text, arguments = f"{TICKS}python\n{code}\n{TICKS}", json.dumps({"code": code})
    cut_text = text[: data.draw(st.integers(0, len(text) - 1))]
    cut_arguments = arguments[: data.draw(st.integers(0, len(arguments) - 1))]

    assert runnable(parse({"content": text})) == runnable(parse(call(arguments))) == [code]
    assert runnable(parse({"content": fence(code)})) == [code]
    for finish in ("length", "stop"):
        assert runnable(parse({"content": cut_text}, finish=finish)) == []
        assert runnable(parse(call(cut_arguments), finish=finish)) == []


@given(programs, st.integers(1, 9))
def test_how_a_call_is_chunked_does_not_matter(code, size):
    arguments = json.dumps({"code": code})
    parts = [({}, None, arguments[at : at + size]) for at in range(0, len(arguments), size)]

    assert runnable(parse(*pieces(({}, "python", ""), *parts))) == [code]


def test_a_character_split_between_chunks_is_joined():
    assert parse({"content": "\ud83d"}, {"content": "\ude00 \ud800"}).text == "😀 \ufffd"


CODE = "if a < 1:\n    print('</b>')"
AS_JSON = json.dumps({"name": "python", "arguments": {"code": CODE}})
AS_QWEN = f"<function=python>\n<parameter=code>\n{CODE}\n</parameter>\n</function>"


@pytest.mark.parametrize("fences_run", [True, False])
@pytest.mark.parametrize(
    "text",
    [
        f"I will look.\n<tool_call>\n{AS_JSON}\n</tool_call>",
        f"<think>So.</think><tool_call>\n{AS_QWEN}\n</tool_call>\n",
        AS_QWEN,
        AS_JSON,
        f"```json\n{AS_JSON}\n```",
        f"[{AS_JSON}]",
        f"```tool_call\n{AS_JSON}\n```",
        json.dumps({"type": "function", "name": "python", "parameters": {"code": CODE}}),
        json.dumps({"arguments": {"code": CODE}, "name": "python"}),
        f"I must use <tool_call> tags.\n<tool_call>{AS_JSON}</tool_call>",
        f"<function_call>{AS_JSON}</function_call>",
        f"<TOOLCALL>[{AS_JSON}]</TOOLCALL>",
        f"<seed:tool_call>{AS_QWEN}</seed:tool_call>",
        f"functools[{AS_JSON}]",
        "<|channel|>commentary to=functions.python <|constrain|>json"
        f"<|message|>{json.dumps({'code': CODE})}<|call|>",
        f"[TOOL_CALLS]python[CALL_ID]a1[ARGS]{json.dumps({'code': CODE})}",
        f"[TOOL_CALLS][{AS_JSON}]",
        f"[TOOL_CALLS]python[ARGS]{json.dumps({'code': CODE})}",
        f"<tool_call>python<arg_key>code</arg_key><arg_value>{CODE}</arg_value></tool_call>",
        f'<invoke name="python"><parameter name="code">{CODE}</parameter></invoke>',
    ],
)
def test_a_call_that_comes_as_text_runs_whole_or_not_at_all(text, fences_run):
    assert runnable(parse({"content": text}, fences_run=fences_run)) == [CODE]
    for end in range(text.index("print")):
        assert not runnable(parse({"content": text[:end]}, fences_run=fences_run))
    assert not runnable(parse({"content": text}, finish="length", fences_run=fences_run))


@pytest.mark.parametrize(
    ("text", "problems"),
    [
        (f"Qwen writes `<tool_call>{AS_JSON}</tool_call>`", []),
        (f"It looks like this:\n```xml\n{AS_QWEN}\n```", []),
        ("The parser looks for <tool_call> tags.", []),
        ('{"name": "Ada", "arguments": {}}', []),
        ('[{"name": "python", "version": "3.12"}]', []),
        ('{"name": "python", "arguments": {"code": "half', ["written_call"]),
        (f"{AS_QWEN}\nThe output is 3.", ["written_call"]),
        ('<tool_call>{"name": "python", "arguments": {"code": "half', ["written_call"]),
        ("<|tool_call>call:python{code:1}", ["written_call"]),
        ('<tool_call>{"name": "bash", "arguments": {"command": "ls"}}', ["unknown_tool"]),
    ],
)
def test_a_call_that_is_quoted_is_an_answer_and_a_broken_one_is_told_of(text, problems):
    assert [cell.problem for cell in parse({"content": text}, fences_run=False).cells] == problems


@pytest.mark.parametrize(
    ("before", "expected"), [("I could try\n", []), ("", ["a"]), ("Hm.</think>So:\n", ["a"])]
)
def test_a_block_in_what_may_be_an_unfinished_thought_does_not_run(before, expected):
    reply = parse({"content": f"{before}```python\na\n```\nBut wait"}, finish="length")

    assert runnable(reply) == expected


@pytest.mark.parametrize("fences_run", [True, False])
@pytest.mark.parametrize(
    ("text", "cell", "prose"),
    [
        ('done("SELECT 1")', 'done("SELECT 1")', ""),
        ('\ndone("""a\nb""")\n\nThat is it.', 'done("""a\nb""")', "That is it."),
        ('act("look")  # first\nact("go east")', 'act("look")  # first', 'act("go east")'),
        ("done(value) ends the turn.", None, "done(value) ends the turn."),
        ("act([0, -1])", "act([0, -1])", ""),
        ("act(callback)", None, "act(callback)"),
        ('done("half', None, 'done("half'),
        ('Call done("x")', None, 'Call done("x")'),
    ],
)
def test_a_reply_that_opens_with_a_bare_call_runs_it(text, cell, prose, fences_run):
    reply = parse({"content": text}, fences_run=fences_run)

    assert (runnable(reply), reply.text) == ([cell] if cell else [], prose)
