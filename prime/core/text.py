def well_formed(text: str) -> str:
    """Text that UTF-8 can carry: split surrogate pairs are joined, and lone halves replaced."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
