"""The order of targets."""

from collections.abc import Iterable, Mapping

from ckptbuild.engine.target import Target


class Cycle(Exception):
    """Its argument is the names around the cycle, the first of them again last."""


def ordered(targets: Mapping[str, Target], wanted: Iterable[str]) -> list[str]:
    """The wanted targets and all that they come after, each after those, and otherwise as written."""
    done: dict[str, None] = {}
    for name in wanted:
        trail = {name: iter(targets[name].after)}
        while trail:
            current = next(reversed(trail))
            following = next((other for other in trail[current] if other not in done), None)
            if following is None:
                done[current] = None
                del trail[current]
            elif following in trail:
                names = list(trail)
                raise Cycle([*names[names.index(following) :], following])
            else:
                trail[following] = iter(targets[following].after)
    return list(done)
