"""Writes a row's timings, and whether they meet its goals, as a line of a Markdown table."""

import statistics

from timing import Timing

HEADER = (
    "| work | data | ckptbuild | peers, and how much faster ckptbuild is | floor, and how much slower | goals |\n"
    "| --- | --- | --- | --- | --- | --- |"
)
UNITS = {"seconds": " s", "cpu": " s of CPU", "load": "% of a core", "megabytes": " MB"}


def typical(timings):
    seconds, megabytes, cpu, _ = zip(*timings, strict=True)
    return Timing(statistics.median(seconds), max(megabytes), statistics.median(cpu))


def times(ratio):
    return f"{ratio:.1f}x" if ratio >= 5 else f"{ratio:.2f}x"


def figures(timing, fields=("seconds", "megabytes")):
    return ", ".join(f"{getattr(timing, field):.{0 if field == 'megabytes' else 2}f}{UNITS[field]}" for field in fields)


def goals(row, timings, ours):
    """Each goal in words, and whether this timing of ckptbuild meets it."""
    for peer in row.peers:
        if peer.goal:
            yield f"{peer.goal}x {peer.name}", timings[peer.name].seconds >= peer.goal * ours.seconds
    if row.floor and row.floor.goal:
        yield f"within {row.floor.goal}x the floor", ours.seconds <= row.floor.goal * timings["floor"].seconds
    for field, most in row.limits.items():
        yield f"{most}{UNITS[field]}", getattr(ours, field) <= most


def verdicts(row, timings):
    """A goal is met only if every interface meets it."""
    results = {own.name: dict(goals(row, timings, timings[own.name])) for own in row.ours}
    for goal in results[row.ours[0].name]:
        missing = [name for name, met in results.items() if not met[goal]]
        by = f" by {' and '.join(missing)}" if len(missing) < len(results) else ""
        yield f"{goal}: **missed{by}**" if missing else f"{goal}: met"


def line(row, samples):
    """`samples` has the timings of each entrant, by name. Ratios are those of the first interface."""
    timings = {name: typical(own) for name, own in samples.items()}
    first = timings[row.ours[0].name]
    fields = ["load"] if "load" in row.limits else ["seconds", "cpu"] if "cpu" in row.limits else ["seconds"]
    ours = [
        f"{own.name} " * (len(row.ours) > 1) + figures(timings[own.name], [*fields, "megabytes"]) for own in row.ours
    ]
    peers = [
        f"{peer.name} {figures(timings[peer.name])}: {times(timings[peer.name].seconds / first.seconds)}"
        for peer in row.peers
    ]
    floor = timings.get("floor")
    floors = [f"{floor.seconds:.2f} s: {times(first.seconds / floor.seconds)}"] if floor else []
    cells = [[row.work], [str(row.data)], ours, peers, floors, verdicts(row, timings)]
    return f"| {' | '.join(map('; '.join, cells))} |"
