"""Real kernels: state, output, hangs, deaths and the side channel."""

import asyncio
import re
import time
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prime_kernels import output
from prime_kernels.output import OutputCapture, plain


async def test_variables_survive_a_failed_cell(cell):
    await cell("n = 6")
    failed = await cell("n / 0")

    assert (failed.status, failed.error) == ("error", "ZeroDivisionError")
    assert "n / 0" in failed.output
    assert (await cell("n * 7")).output == "42\n"


async def test_a_traceback_leaves_out_the_kernels_own_frames(cell):
    assert "IPython" not in (await cell("open('missing')")).output


async def test_asyncio_run_works_as_in_a_script(cell):
    assert (await cell("import asyncio\nasyncio.run(asyncio.sleep(0, 1))")).output == "1\n"
    assert (await cell("await asyncio.sleep(0, 2)")).output == "2\n"


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("!echo {p} {p.upper()} $p", "$ echo py PY $p\npy PY py"),
        ("!for p in sh; do echo $p ${p} '$p'; done", "sh sh $p"),
        ("!echo {1,2} $p | awk '{p[$1]++} {print $2, $3}'", "2 py"),
        (
            "def f(q):\n    lines = !echo {q}; echo $q\n    return lines\nf(1)",
            "$ echo 1; echo $q\n['1', '1']",
        ),
    ],
)
async def test_python_variables_reach_a_command_and_spare_its_syntax(cell, code, expected):
    assert (await cell(f"p = 'py'\n{code}")).output == f"{expected}\n"


async def test_a_bash_cell_runs_whole_and_waits_for_no_background_command(cell):
    result = await cell("%%bash\ncat\nsleep 99 &\necho {one}\nexit 2", timeout=10)

    assert (result.status, result.output) == ("error", "{one}\n[exit status 2]\n")
    assert (await cell("1")).status == "ok"


async def test_await_works_at_the_top_level(cell):
    assert (await cell("import asyncio\nawait asyncio.sleep(0, 'woken')")).output == "'woken'\n"


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("os._exit(1)", "exit status 1"),
        ("import ctypes; ctypes.string_at(0)", "Segmentation fault"),
        ("os.kill(os.getpid(), 9)", "memory"),
    ],
)
async def test_a_death_is_noticed_and_no_cell_is_replayed(cell, workspace, code, cause):
    await cell("import os\nkept = 1\nprint('ran', file=open('count', 'a'), flush=True)")
    started = time.monotonic()
    died = await cell(f"print('last words', end='')\n{code}")

    assert time.monotonic() - started < 2
    assert (died.status, died.output) == ("died", "last words")
    assert cause in died.death
    assert (await cell("kept")).error == "NameError"
    assert (workspace / "count").read_text() == "ran\n"


async def test_a_death_between_cells_is_reported(cell):
    await cell("import os, threading\nthreading.Timer(0.1, os._exit, [3]).start()")
    await asyncio.sleep(1)

    assert (await cell("1")).death == "exit status 3"
    assert (await cell("2")).output == "2\n"


@pytest.mark.parametrize("sandbox", [{}, {"sandbox": False}])
async def test_a_cell_that_kills_the_template_costs_only_its_variables(make_kernel, sandbox):
    kernel = await make_kernel(**sandbox)
    code = "import os, time\nos.kill(os.getppid(), 9)\ntime.sleep(20)"

    assert (await kernel.execute(code, 30, 1000)).status == "died"
    assert (await kernel.execute("2", 30, 1000)).output == "2\n"


async def test_exit_ends_the_cell_and_not_the_kernel(cell):
    await cell("n = 1\nexit()\nn = 2")
    await asyncio.sleep(0.3)

    assert (await cell("n")).output == "1\n"


@pytest.mark.parametrize(
    ("code", "shown"),
    [
        ("input()", "does not support input"),
        ("import getpass; getpass.getpass()", "does not support input"),
        ("!read x", "[exit status 1]"),
        ("!cat /dev/tty", "[exit status 1]"),
        ("import sys; sys.stdin.read()", "''"),
    ],
)
async def test_reading_input_fails_at_once(cell, code, shown):
    result = await cell(code, timeout=10)

    assert result.status != "timeout"
    assert shown in result.output


@pytest.mark.parametrize(
    "hang",
    [
        "while True: pass",
        "await asyncio.sleep(1e6)",
        "await asyncio.sleep(0)\nwhile True: pass",
        "!sleep 999",
    ],
)
async def test_a_timeout_interrupts_and_keeps_output_and_variables(cell, hang):
    await cell("import asyncio\nn = 1")
    result = await cell(f"print('so far')\n{hang}", timeout=0.5)

    assert (result.status, result.death) == ("timeout", None)
    assert result.output.startswith("so far\n")
    assert (await cell("n")).output == "1\n"


async def test_a_cell_that_ignores_the_interrupt_is_killed(cell):
    stubborn = "while True:\n  try: time.sleep(9)\n  except KeyboardInterrupt: print('no')"
    result = await cell(f"import time\n{stubborn}", timeout=0.5)

    assert (result.status, result.output) == ("timeout", "no\n")
    assert result.death
    assert (await cell("2")).output == "2\n"


async def test_every_kind_of_output_is_shown_in_order(cell):
    result = await cell(r"""
import os, sys, threading, logging, multiprocessing
thread = threading.Thread(target=print, args=["thread"]); thread.start(); thread.join()
os.write(1, b"raw \xff \x00\n")
print("stderr \ud800", file=sys.stderr)
!echo shell; exit 3
child = multiprocessing.get_context("fork").Process(target=print, args=["child"])
child.start(); child.join()
display({1: 2})
"value"
""")

    assert result.output.splitlines() == [
        "thread",
        r"raw \xff \x00",
        r"stderr \ud800",
        "shell",
        "[exit status 3]",
        "child",
        "{1: 2}",
        "'value'",
    ]


async def test_what_a_thread_prints_between_cells_comes_with_the_next(cell):
    await cell("import threading\nthreading.Timer(0.2, print, ['late']).start()")
    await asyncio.sleep(1)

    assert (await cell("1")).output == "late\n1\n"


async def test_a_flood_is_clipped_kept_on_disk_and_held_in_no_memory(cell):
    memory = "import psutil; print(psutil.Process().memory_info().rss)"
    before = int((await cell(memory)).output)
    tracemalloc.start()
    flood = await cell("print('first')\nfor _ in range(200_000): print('x' * 999)\nprint('last')")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert flood.output.startswith("first\n")
    assert flood.output.endswith("last\n")
    assert len(flood.output) < 4300
    assert peak < 20e6
    assert int((await cell(memory)).output) - before < 20e6
    path = re.search(r"all of it is in (\S+)", flood.output)[1]
    assert (await cell(f"import os; os.path.getsize({path!r})")).output == "200000011\n"
    Path(path).unlink()


async def test_progress_bars_and_colours_are_cleaned(cell):
    bar = r"for n in range(101): print(f'\r\x1b[32m{n}%\x1b[0m', end='')"

    assert (await cell(f"{bar}\nprint('\\r\\n\\x1b]0;title\\x07end')")).output == "100%\nend\n"


async def test_a_cell_calls_the_host_from_many_threads_at_once(make_kernel):
    everyone = asyncio.Barrier(8)

    async def double(number):
        await everyone.wait()
        return number * 2

    kernel = await make_kernel({"double": double})
    code = """
from concurrent.futures import ThreadPoolExecutor
from prime_kernels.inside import host
print(list(ThreadPoolExecutor(8).map(lambda n: host.call("double", n), range(8))))
host.call("double")"""
    result = await kernel.execute(code, 20, 1000)

    assert result.output.startswith("[0, 2, 4, 6, 8, 10, 12, 14]\nHelperError: ")
    assert "missing 1 required" in result.output


def test_saved_outputs_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(output, "FILE_BYTES", 1_000_000)
    monkeypatch.setattr(output, "FOLDER_BYTES", 3_000_000)
    for _ in range(6):
        capture = OutputCapture(tmp_path)
        for _ in range(20):
            capture.write(b"x" * 100_000)
        assert "the first 1,000,000 are in" in capture.finish(100)

    assert sum(file.stat().st_size for file in tmp_path.iterdir()) == 3_000_000


def test_an_output_that_cannot_be_saved_says_so(tmp_path):
    capture = OutputCapture(tmp_path / "gone")
    capture.write(b"x" * 1000)

    assert "could not be saved" in capture.finish(100)


@given(st.text(st.sampled_from("a\n\r\x1b[]0;m\x07\x00\x9b\\")))
def test_plain_text_has_no_control_characters_and_stays_as_it_is(text):
    assert plain(text).replace("\n", "").isprintable()
    assert plain(plain(text)) == plain(text)


@pytest.mark.parametrize(
    "code",
    [
        "sys.stdout = sys.stderr = io.StringIO()",
        "with open('r', 'w') as f: sys.stdout = f",
        "with open('r', 'w') as f: sys.stderr = f; 1 / 0",
        "sys.stdout.close()",
        "sys.stdout = io.TextIOWrapper(sys.stdout.buffer)",
        "sys.stdout = io.TextIOWrapper(sys.stdout.detach())",
        "sys.stdout = None",
        "os.dup2(os.open(os.devnull, os.O_WRONLY), 1)",
    ],
)
async def test_a_cell_that_takes_stdout_away_ends_and_the_next_one_prints(cell, code):
    taken = await cell(f"import io, os, sys\n{code}", timeout=10)
    after = await cell("print(1); print(2, file=sys.stderr); os.system('echo 3')")

    assert taken.status == ("error" if "1 / 0" in code else "ok")
    assert ("ZeroDivisionError" in taken.output) == ("1 / 0" in code)
    assert after.output.split() == ["1", "2", "3", "0"]
