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


LARGE = "rows = [{'n': n, 'tags': []} for n in range(20_000)]"
ARRAY = "import numpy as np; rows = np.zeros(50_000)"
FRAME = """
import numpy as np, pandas as pd
rows = pd.DataFrame({'a': np.zeros(30_000), 's': 'x', 'o': [[] for _ in range(30_000)]})
"""
POINTS = """
import dataclasses
@dataclasses.dataclass
class Point:
    x: int
rows = [Point(n) for n in range(20_000)]
"""
SPY = """
from prime_kernels.inside import variables
def spy(saver, name, *rest, original=variables.Saver._try_alone):
    print(name, file=open("read.txt", "a"), flush=True)
    return original(saver, name, *rest)
variables.Saver._try_alone = spy
"""
THREAD = """
import threading, time
go = threading.Event(); threading.go = go; del go
def work():
    threading.go.wait(); rows[5]['n'] = -1
threading.worker = threading.Thread(target=work); threading.worker.start()
"""
SET = "rows[5]['n'] = -1"
IS_SET = "rows[5]['n'] == -1"
FUNCTION = f"def change(): {SET}"
MODULE = "import __main__\ndef change(): __main__.rows.pop()"


async def run_and_save(kernel, *cells):
    for cell in cells:
        result = await kernel.execute(cell, 30, 2000)
        assert result.status == "ok", result.output
        name = await kernel.call("save", beside_cells=True)
    return name


@pytest.mark.parametrize(
    "cells",
    [
        [LARGE],
        [LARGE, "rows[:3]", "rows"],
        [LARGE, "alias = rows; some = rows[::2]; row = rows[1]"],
        [LARGE, FUNCTION, "change()"],
        [LARGE, "len(globals())"],
        [ARRAY, "part = rows[:100]"],
        [FRAME, "rows.head()"],
        [FRAME, "column = rows['a']; rows.loc[3]; other = rows.sort_values('a')"],
        [POINTS],
    ],
)
async def test_a_large_variable_that_no_code_used_is_not_read(make_kernel, workspace, cells):
    kernel = await make_kernel()
    await run_and_save(kernel, SPY, *cells)
    (workspace / "read.txt").unlink()
    name = await run_and_save(kernel, "print(1)", "import os; small = [os.getcwd()]", "!echo 1")

    assert "rows" not in (workspace / "read.txt").read_text().split()
    successor = await make_kernel()
    assert await successor.call("restore", name) == {}
    assert (await successor.execute("len(rows) >= 20_000", 30, 100)).output.strip() == "True"


@pytest.mark.parametrize(
    ("setup", "change", "check"),
    [
        (LARGE, SET, IS_SET),
        (f"{LARGE}; rows", "Out[max(Out)][5]['n'] = -1", IS_SET),
        (f"{LARGE}; import os; os.kept = rows; rows", "os.kept[5]['n'] = -1", IS_SET),
        (f"{LARGE}; row = rows[5]", "row['n'] = -1", f"{IS_SET} and row is rows[5]"),
        (f"{LARGE}; rows[5]", "_['n'] = -1", IS_SET),
        (f"{LARGE}; rows[5]", "tags = _['tags']", "tags is rows[5]['tags']"),
        (f"{LARGE}; import os; os.kept = rows", "os.kept[5]['n'] = -1", IS_SET),
        (
            f"{LARGE}; import os; os.kept = rows[5]",
            "os.kept['tags'] += [1]",
            "rows[5]['tags'] > []",
        ),
        (f"{LARGE}; import os; os.each = iter(rows[5:])", "next(os.each)['n'] = -1", IS_SET),
        (f"{LARGE}\n{FUNCTION}\ndef outer(): change()", "outer()", IS_SET),
        (f"{LARGE}\n{FUNCTION}\nimport os; os.hook = change", "os.hook()", IS_SET),
        (f"{LARGE}\nclass A:\n def __neg__(self): {SET}\na = A()", "-a", IS_SET),
        (f"{LARGE}; f = (lambda r: lambda: r.update(n=-1))(rows[5])", "f()", IS_SET),
        (f"{LARGE}\ndef steps():\n yield\n {SET}\n yield\ng = steps(); next(g)", "next(g)", IS_SET),
        (f"{LARGE}\ndef _(): {SET}\nimport os; os.hook = _", "os.hook()", IS_SET),
        (LARGE + THREAD, "threading.go.set(); threading.worker.join()", IS_SET),
        (f"{LARGE}; code = {SET!r}", "exec(code)", IS_SET),
        (f"{LARGE}; code = {SET!r}; run = exec", "run(code)", IS_SET),
        (f"{LARGE}; exec({FUNCTION!r})", "change()", IS_SET),
        (LARGE, "globals()['ro' + 'WS'.lower()][5]['n'] = -1", IS_SET),
        (f"{LARGE}; import os; os.names = globals()", "os.names['rows'][5]['n'] = -1", IS_SET),
        (LARGE, f"%time {SET}", IS_SET),
        (LARGE, "!echo {rows[5].update(n=-1)}", IS_SET),
        (
            f"{LARGE}; open('m.py', 'w').write({MODULE!r}); import m",
            "m.change()",
            "len(rows) == 19_999",
        ),
        (f"{ARRAY}; import os; os.view = rows[5:]", "os.view[0] = 1", "rows[5] == 1"),
        (f"{ARRAY}; view = memoryview(rows)", "view[5] = 1", "rows[5] == 1"),
        (f"{ARRAY}; import weakref; weak = weakref.ref(rows)", "weak()[5] = 1", "rows[5] == 1"),
        (
            "import mmap, numpy as np; m = mmap.mmap(-1, 10**6); rows = np.frombuffer(m, 'u1')",
            "m[5] = 1",
            "rows[5] == 1",
        ),
        (f"{FRAME}np.kept = rows['o'][5]", "np.kept.append(1)", "rows['o'][5] == [1]"),
        (f"{FRAME}np.kept = rows['a'].array", "np.kept._ndarray[5] = 1", "rows['a'][5] == 1"),
        (
            f"{FRAME}np.kept = np.zeros(50_000, 'M8[s]'); rows = pd.Series(np.kept, copy=False)",
            "np.kept[5] = 1",
            "rows[5].second == 1",
        ),
        (f"{FRAME}np.kept = rows.columns", "np.kept.name = 'k'", "rows.columns.name == 'k'"),
        (f"{POINTS}dataclasses.kept = Point", "dataclasses.kept.y = 1", "rows[5].y == 1"),
        (
            f"{POINTS}dataclasses.kept = vars(rows[5])",
            "dataclasses.kept['x'] = 1",
            "rows[5].x == 1",
        ),
    ],
)
async def test_a_change_to_a_large_variable_is_never_missed(make_kernel, setup, change, check):
    kernel = await make_kernel()
    name = await run_and_save(kernel, setup, "pass", change)
    await kernel.execute("del rows", 30, 100)
    await kernel.call("restore", name)

    assert (await kernel.execute(f"bool({check})", 30, 2000)).output.strip() == "True"
