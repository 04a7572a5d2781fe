"""Variables pass from one real kernel to the next."""

import pytest

from prime_kernels.errors import CallFailed


@pytest.fixture
def revived(make_kernel):
    """Runs one cell, saves, and runs another in a new kernel. Returns its output and the losses."""

    async def revive(before, after):
        old, new = await make_kernel(), await make_kernel()
        made = await old.execute(before, 30, 2000)
        assert made.status == "ok", made.output
        name = await old.call("save", beside_cells=True)
        old.close()
        lost = await new.call("restore", name)
        return (await new.execute(after, 30, 2000)).output.strip(), lost

    return revive


CLASSES = """
import dataclasses, enum, collections
@dataclasses.dataclass
class Point:
    x: int
    tags: list = dataclasses.field(default_factory=list)
    def scaled(self): return self.x * scale
class Sub(Point):
    def scaled(self): return super().scaled() + 1
class Colour(enum.Enum):
    RED = 1
Pair = collections.namedtuple("Pair", "a b")
scale, p, c, pair = 1, Sub(2), Colour.RED, Pair(1, 2)
"""
COUNTER = """
def counter():
    n = 0
    def up():
        nonlocal n
        n += 1
        return up
    return up, lambda: n
up, now = counter()
"""


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("b = a = []", "a is b", "True"),
        ("x = {}; a = [x]; b = {'k': x}; del x", "a[0] is b['k']", "True"),
        ("a, b, c = [], [], []; a += [b]; c += [b, a]", "a[0] is b is c[0] and c[1] is a", "True"),
        ("n = 1\ndef f(k=2): return n * k\ntable = [f]", "n = 5; f(), table[0] is f", "(10, True)"),
        ("def f():\n    global n; n = 7", "f(); n", "7"),
        (COUNTER, "up()(); now()", "2"),
        ("from functools import cache\n@cache\ndef f(n): return n and n + f(n - 1)", "f(3)", "6"),
        (
            CLASSES,
            "scale = 10; p.scaled(), isinstance(p, Point), c is Colour.RED, pair.b, Point(1)",
            "(21, True, True, 2, Point(x=1, tags=[]))",
        ),
        (
            "import xml.dom.minidom, json as j",
            "xml.dom.minidom.Node.TEXT_NODE, j.dumps(1)",
            "(3, '1')",
        ),
        (
            "import os, sys; os.mkdir('d'); os.chdir('d'); os.environ['A'] = 'b'\n"
            "sys.path += ['/x']",
            "os.getcwd()[-2:], os.environ['A'], '/x' in sys.path",
            "('/d', 'b', True)",
        ),
        (
            "big = bytes(range(256)) * 20_000; _own = '\\ud800'",
            "len(big), len(_own)",
            "(5120000, 1)",
        ),
    ],
)
async def test_state_comes_back_as_it_was(revived, before, after, expected):
    assert await revived(before, after) == (expected, {})


async def test_what_cannot_be_saved_is_named_and_no_file_is_reopened(revived, workspace):
    before = """
import socket
f = open("a.txt", "w"); f.write("kept"); f.flush()
with open("b.txt", "w") as closed: closed.write("kept")
nested, s, g, fine = [open("a.txt")], socket.socket(), (n for n in "ab"), 1
def uses(): return g, fine
"""
    output, lost = await revived(before, "g = 0; uses()")

    assert output == "(0, 1)"
    assert lost.keys() == {"f", "closed", "nested", "s", "g"}
    assert (workspace / "a.txt").read_text() == (workspace / "b.txt").read_text() == "kept"


async def test_a_variable_that_will_not_load_costs_no_other(revived):
    before = "open('m.py', 'w').write('class A: pass')\nimport m\na, n = m.A(), 1\n!rm m.py"
    output, lost = await revived(before, "n")

    assert (output, lost.keys()) == ("1", {"m", "a"})


@pytest.fixture
def disk(tmp_path):
    return lambda: sum(file.stat().st_size for file in tmp_path.glob("scratch/snapshots/main/*"))


async def test_big_unchanged_variables_are_not_written_again(make_kernel, disk):
    kernel = await make_kernel()
    big = "import os; blob = bytearray(os.urandom(20_000_000))\n"
    big += "rows = [{'n': n} for n in range(10**5)]"
    await kernel.execute(big, 30, 100)
    await kernel.call("save", beside_cells=True)
    first = disk()
    for step in range(4):
        await kernel.execute(
            f"a = list(range({step})); row = rows[{step}]; held = [a, blob]", 30, 100
        )
        await kernel.call("save", beside_cells=True)

    assert first > 20e6
    assert disk() - first < 20_000
    await kernel.execute("blob[5] ^= 1", 30, 100)
    await kernel.call("save", beside_cells=True)
    assert 1e6 < disk() - first < 1.2e6


async def test_disk_use_is_bounded_and_the_too_large_is_named(make_kernel, disk):
    kernel = await make_kernel()
    limits = "from prime_kernels.inside import snapshots as s, chunks as c, host\n"
    await kernel.execute(
        f"{limits}s.KEPT_BYTES, c.STREAM_BYTES = 8e6, 3e6; huge = 'x' * 10**7", 30, 99
    )
    names = []
    for _ in range(20):
        await kernel.execute("import os; blob = os.urandom(2_000_000)", 30, 100)
        names.append(await kernel.call("save", beside_cells=True))

    assert disk() < 12e6
    assert (await kernel.call("restore", names[-1])).keys() == {"huge"}
    await kernel.execute("huge = [huge]", 30, 100)
    await kernel.call("save", beside_cells=True)
    await kernel.execute("huge.clear()", 30, 100)
    assert await kernel.call("restore", await kernel.call("save", beside_cells=True)) == {}
    with pytest.raises(CallFailed, match="no longer"):
        await kernel.call("restore", names[0])
