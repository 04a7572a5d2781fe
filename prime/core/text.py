import re


def well_formed(text: str) -> str:
    """Text that UTF-8 can carry: split surrogate pairs are joined, and lone halves replaced."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def counted(number: int, noun: str, width: int = 1) -> str:
    return f"{number:>{width},} {noun}{'' if number == 1 else 's'}"


def clip(text: str, most: int) -> str:
    """The two ends of a text, in at most so many characters."""
    gap = " [...] "
    if len(text) <= most:
        return text
    half = max((most - len(gap)) // 2, 1)
    return text[:half] + gap + text[-half:]


def shortened(text: str, width: int) -> str:
    """Its start, on one line, for a person to glance at."""
    line = " ".join(text.split())
    return line if len(line) <= width else f"{line[: width - 1]}…"


def spelled_out(text: str) -> str:
    """With each character that a terminal would hide or obey written as an escape."""
    return re.sub(r"[^\n\t -~]", lambda c: c[0] if c[0].isprintable() else ascii(c[0])[1:-1], text)
