"""The benchmarks compare their figures with their targets here."""


def report(targets: list[tuple[str, float, float]]) -> int:
    """Print each name, figure and upper limit. Return the exit status: 1 if any is missed."""
    print("\n| | Measured | At most |\n|---|---|---|")
    for name, value, most in targets:
        print(f"| {name} | {value:,.4g}{'' if value <= most else ' MISSED'} | {most:,} |")
    return int(any(value > most for _, value, most in targets))
