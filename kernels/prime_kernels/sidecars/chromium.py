"""This sidecar drives the Chromium page behind the `browser` helper, which calls it by name."""

import base64
import contextlib
import functools
import itertools
import shutil
from pathlib import Path
from typing import Any

from playwright.sync_api import Error, sync_playwright

_PROGRAMS = "chromium", "chromium-browser", "google-chrome", "microsoft-edge"
_ROLES = ["button", "link", "textbox", "searchbox", "combobox", "checkbox", "radio", "switch"]
_ROLES += ["tab", "menuitem", "option", "spinbutton", "slider"]
_ACTION_MS = 5000
_LOADING_MS = 30_000
_QUIET_MS = 1500
_TRIES = 10
_dialogs: list[str] = []


@functools.cache
def _context() -> Any:
    chromium = _playwright().chromium
    found = [chromium.executable_path, *filter(None, map(shutil.which, _PROGRAMS))]
    if not (program := next((each for each in found if Path(each).exists()), None)):
        raise ValueError("Chromium is missing. The user can run: playwright install chromium")
    browser = chromium.launch(executable_path=program)
    context = browser.new_context(viewport={"width": 1280, "height": 800})
    context.set_default_timeout(_ACTION_MS)
    context.set_default_navigation_timeout(_LOADING_MS)
    context.on("dialog", _accept)
    return context


@functools.cache
def _playwright() -> Any:
    return sync_playwright().start()


def _accept(dialog: Any) -> None:
    _dialogs.append(f"[A dialog was accepted: {dialog.message}]")
    dialog.accept()


def _page() -> Any:
    """Return the newest tab, as a link may have opened one."""
    return _context().pages[-1] if _context().pages else _context().new_page()


def _find(target: str, role: str | None = None) -> Any:
    """Return the one visible element that the target names, preferring an exact match."""
    for _ in range(_TRIES):  # the page may still be drawing it
        for exact, frame in itertools.product((True, False), _page().frames):
            for each in _candidates(frame, target, role, exact=exact):
                visible = each.filter(visible=True)
                count = visible.count()
                if count == 1:
                    return visible
                if count:
                    remedy = 'Give role=, "css=..." or a position.'
                    raise ValueError(f"{count} elements match {target!r}. {remedy}")
        _page().wait_for_timeout(300)
    raise ValueError(f"Nothing on the page is named {target!r}. See browser.outline().")


def _candidates(frame: Any, target: str, role: str | None, *, exact: bool) -> list[Any]:
    """Return the locators to try for a target, with controls before plain text."""
    if target.startswith("css="):
        return [frame.locator(target).first]
    if role:
        return [frame.get_by_role(role, name=target, exact=exact)]
    controls = [frame.get_by_role(each, name=target, exact=exact) for each in _ROLES]
    others = frame.get_by_label, frame.get_by_placeholder, frame.get_by_text
    any_control = functools.reduce(lambda one, other: one.or_(other), controls)
    return [any_control, *(find_by(target, exact=exact) for find_by in others)]


def _loaded_page() -> Any:
    """Return the page after a short wait for its network to go quiet."""
    with contextlib.suppress(Error):  # a page that polls is never quiet
        _page().wait_for_timeout(50)
        _page().wait_for_load_state("networkidle", timeout=_QUIET_MS)
    return _page()


def open(url: str) -> None:
    _page().goto(url if "://" in url or url.startswith(("data:", "about:")) else f"http://{url}")


def click(target: str | float, y: float | None, role: str | None) -> None:
    if isinstance(target, str):
        _find(target, role).click()
    else:
        _page().mouse.click(target, y)


def type(text: str, into: str | None) -> None:
    if not into:
        _page().keyboard.type(text)
    elif (field := _find(into)).evaluate("each => (each.control ?? each).tagName") == "SELECT":
        field.select_option(text)
    else:
        field.fill(text)


def press(key: str) -> None:
    _page().keyboard.press(key)


def scroll(down: float) -> None:
    _page().mouse.wheel(0, down)


def evaluate(script: str) -> Any:
    return _page().evaluate(script)


def outline() -> str:
    """Return the accessibility tree of the page and its frames, after any new dialogs."""
    page = _loaded_page()
    lines = [*_dialogs, f"[{page.title()} {page.url}]", page.locator(":root").aria_snapshot()]
    for frame in page.frames[1:]:
        with contextlib.suppress(Error):  # it has gone, or is still loading
            lines += [f"[frame {frame.url}]", frame.locator(":root").aria_snapshot(timeout=500)]
    _dialogs.clear()
    return "\n".join(lines)


def screen() -> str:
    """Return a screenshot as a PNG in base64."""
    return base64.b64encode(_loaded_page().screenshot()).decode()
