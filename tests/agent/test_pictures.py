"""Pictures on their way from a cell, or from the user, to a model."""

import io
import json

import pytest
from PIL import Image

from prime.agent.history import MessageHistory
from prime.core import events as e
from prime.core.errors import UsageError
from prime.core.pictures import fitted, opened, pictures_in
from prime.models.ollama import _message
from support.model_server import Code, Refusal, call, deltas

RED = "from PIL import Image; red = Image.new('RGB', (4000, 1000), 'red')"


def saved(image, kind="png", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def seen(request):
    return [opened(each) for message in request["messages"] for each in pictures_in(message)]


async def test_a_plot_arrives_as_an_image_and_stays_in_place(harness, server):
    plot = "import matplotlib.pyplot as plt; plt.bar([1], [1], color='#00ff00'); plt.show()"
    child = '!python -c "import matplotlib.pyplot as p; print(p.get_backend())"'
    await harness.run(Code(plot), Code(child), "Done.", cell_format="tool")

    _, second, third = server.requests
    [picture] = seen(second)
    assert picture.getpixel((picture.width // 2, picture.height // 2)) == (0, 255, 0)
    assert [each["role"] for each in second["messages"][-3:]] == ["assistant", "tool", "user"]
    assert third["messages"][: len(second["messages"])] == second["messages"]
    assert harness.outputs() == ["[picture]", "Agg"]
    last = max(n for n, event in enumerate(harness.events) if isinstance(event, e.Replied))
    assert MessageHistory(harness.events[:last]).all() == third["messages"]


async def test_show_takes_the_usual_things_and_refuses_the_rest(harness, server):
    cells = [
        f"{RED}; red.save('a.jpg'); show('a.jpg'); import numpy as n; show(n.eye(9)); red",
        "show(b'no picture')",
        "show(3)",
        "for n in range(30): show(Image.new('L', (1, 1), n))",
    ]
    await harness.run(*map(Code, cells), "Done.", cell_format="fenced")

    assert [each.size for each in seen(server.requests[1])] == [(1568, 392), (9, 9), (1568, 392)]
    assert server.last_message(1)[0]["text"].startswith("Output:\n[picture]")
    _, broken, number, flood = harness.outputs()
    assert "no whole picture" in broken and "cannot be shown" in number and "at most 20" in flood


async def test_pictures_wait_for_the_results_of_all_calls(harness, server):
    codes = [json.dumps({"code": each}) for each in (f"{RED}; show(red)", "1")]
    both = [call(code, id=f"c{n}", index=n) for n, code in enumerate(codes)]
    await harness.run(deltas(*both, finish="tool_calls"), "Done.", cell_format="tool")

    roles = [each["role"] for each in server.requests[1]["messages"]]
    assert roles[-4:] == ["assistant", "tool", "tool", "user"]


@pytest.mark.parametrize("known", [True, False])
async def test_a_model_that_cannot_see_gets_a_note(harness, server, known):
    replies = iter([Code(f"{RED}; show(red)"), "Done."])
    server.answer = lambda r: Refusal(400, "Not a multimodal model") if seen(r) else next(replies)
    result = await harness.run(**{"vision": False} if known else {})

    assert result.status == "done" and len(server.requests) == 3 - known
    assert "cannot see pictures" in server.last_message()
    assert "show(" not in server.requests[-1]["messages"][0]["content"]


async def test_old_pictures_leave_a_full_context(harness, server):
    cells = [Code(f"{RED}; show(Image.new('L', (9, 9), {n}))") for n in range(12)]
    await harness.run(*cells, "Done.", context_window=16_000)

    assert max(len(seen(request)) for request in server.requests) <= 16_000 / 1500
    assert seen(server.requests[-1])[-1].getpixel((0, 0)) == (11, 11, 11)


def test_a_picture_that_the_task_names_is_attached(harness, server, workspace):
    (workspace / "my shot.PNG").write_bytes(saved(Image.new("RGB", (30, 20))))
    (workspace / "bad.png").write_text("no")
    server.script("It is black.")

    assert harness.command('What is in @"my shot.PNG"? Ask @bob.').returncode == 0
    assert [each.size for each in seen(server.requests[0])] == [(30, 20)]
    refused = harness.command("And @bad.png?")
    assert refused.returncode == 2 and "bad.png cannot be attached" in refused.stderr


def test_a_picture_is_upright_opaque_and_small():
    (turned := Image.Exif())[0x0112] = 6
    noise = Image.effect_noise((3000, 3000), 90)

    assert opened(fitted(saved(Image.new("RGB", (40, 20)), "jpeg", exif=turned))).size == (20, 40)
    assert opened(fitted(saved(Image.new("RGBA", (2, 2))))).getpixel((0, 0)) == (255, 255, 255)
    assert opened(large := fitted(saved(noise, "bmp"))).size == (1072, 1072) and len(large) < 2e6
    (deep := Image.new("I;16", (2, 1), 60_000)).putpixel((0, 0), 30_000)
    assert opened(fitted(saved(deep))).getpixel((0, 0)) == (127, 127, 127)
    with pytest.raises(UsageError, match="megapixels"):
        fitted(saved(Image.new("1", (10_000, 8_500))))


def test_ollama_gets_pictures_in_its_own_form():
    picture = fitted(saved(Image.new("RGB", (2, 2))))
    [message] = MessageHistory([e.UserMessage("Look.", pictures=[picture])]).all()

    assert (_message(message)["content"], _message(message)["images"]) == ("Look.", [picture[22:]])
