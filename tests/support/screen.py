"""This module drives the TUI as a user does: it presses keys and reads the screen."""

import asyncio
import contextlib
import time

from textual import events

from prime.core import events as e
from prime.core.home import Home
from prime.store.database import Database
from prime.store.store import Store
from prime.tui.app import PrimeApp


class User:
    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app

    @property
    def session(self):
        return self.app.chat.link.session

    def screen(self):
        return "\n".join(strip.text for strip in self.app.screen._compositor.render_strips())

    async def until(self, condition, seconds=30):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, f"waited in vain:\n{self.screen()}"
            await asyncio.sleep(0.03)

    async def sees(self, *texts):
        await self.until(lambda: all(text in self.screen() for text in texts))

    async def misses(self, text):
        await self.until(lambda: text not in self.screen())

    async def press(self, *keys):
        await self.pilot.press(*keys)

    async def type(self, text):
        """As fast as a terminal can deliver keys, where the pilot would pause after each."""
        for character in text:
            self.app.post_message(events.Key(character, character))
        await self.pilot.pause()

    async def say(self, text, key="enter"):
        await self.type(text)
        await self.press(key)

    async def paste(self, text):
        self.app.post_message(events.Paste(text))
        await self.pilot.pause()

    async def rests(self):
        """Until the agent has read all its mail and stopped, and the screen says so."""
        chat = self.app.chat

        def idle():
            busy = chat.controls.has_unread(self.session)
            busy = busy or chat.controls.info(self.session).status == "running"
            return not (busy or self.app.prompt.agent_works or self.app.prompt.messages_wait)

        await self.until(lambda: self.session and idle())
        await self.pilot.pause()

    def seen(self, kind):
        records = self.app.chat.controls.events(self.session)
        return [record.event for record in records if isinstance(record.event, kind)]


def make_app(harness, session=None, task=None, **settings):
    flags = {name: value for name, value in (harness.settings | settings).items() if value}
    return PrimeApp(str(harness.workspace), flags, session=session, task=task)


@contextlib.asynccontextmanager
async def tui(harness, size=(100, 40), **options):
    async with make_app(harness, **options).run_test(size=size) as pilot:
        user = User(pilot)
        await user.until(user.app._loaded.is_set)
        yield user


def store_session(workspace, steps):
    """A finished session of so many steps, each of which printed its number."""
    home = Home.find()
    home.create()
    with contextlib.closing(Database(home.data)) as database:
        store = Store(database)
        log = store.claim(store.create(workspace))
        past = [e.UserMessage("Count")]
        for step in range(1, steps + 1):
            past.append(e.Replied("m", "", [e.Cell(f"c{step}", f"print({step})")], step=step))
            past.append(e.CellFinished(f"c{step}", "ok", f"number {step}."))
        log.append(*past, e.TurnEnded("done", "Counted."))
        log.release()
    return log.session
