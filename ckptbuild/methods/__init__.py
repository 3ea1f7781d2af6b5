"""How an average combines its inputs. A method is one module, with its keys beside its formula, and one line here."""

import importlib

from ckptbuild.methods.base import Method

# Each one's module and class. The first is the default.
_PLACES = {
    "mean": "mean.Mean",
    "ema": "ema.Ema",
    "linear": "linear.Linear",
    "anneal": "anneal.Anneal",
    "weighted": "weighted.Weighted",
    "task_arithmetic": "task_arithmetic.TaskArithmetic",
    "ties": "ties.Ties",
    "dare": "dare.Dare",
    "dare_ties": "dare_ties.DareTies",
    "slerp": "slerp.Slerp",
    "model_stock": "model_stock.ModelStock",
    "greedy": "greedy.Greedy",
}
METHODS: dict[str, type[Method]] = {
    name: getattr(importlib.import_module(f"{__name__}.{place.partition('.')[0]}"), place.partition(".")[2])
    for name, place in _PLACES.items()
}
DEFAULT = next(iter(METHODS))

__all__ = ["DEFAULT", "METHODS", "Method"]
