"""XGBoost's own callbacks remember their last fit: a reused EarlyStopping ends the next one after a round."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from xgboost.callback import EarlyStopping, TrainingCallback, TrainingCheckPoint


@contextlib.contextmanager
def fresh_callbacks(callbacks: Iterable[TrainingCallback] | None) -> Iterator[None]:
    """Reset them in place, so that their history can be read after the fit, as upstream."""
    undecided = []
    for callback in callbacks or ():
        if isinstance(callback, EarlyStopping):
            callback.stopping_history, callback.best_scores, callback.current_rounds = {}, {}, 0
            if callback.maximize is None:
                undecided.append(callback)
        elif isinstance(callback, TrainingCheckPoint):
            callback._epoch = 0
    try:
        yield
    finally:
        # The direction was inferred from this fit's metric, and the next fit may use another.
        for callback in undecided:
            callback.maximize = None


def rewinder(callbacks: Iterable[TrainingCallback] | None) -> Callable[[], None]:
    """A function that puts the callbacks' attributes back as they are now, with the lists, dicts and sets in them."""
    contents: dict[int, tuple[Any, Any]] = {}
    pending: list[Any] = [vars(callback) for callback in callbacks or ()]
    while pending:
        item = pending.pop()
        if isinstance(item, list | dict | set) and id(item) not in contents:
            contents[id(item)] = item, item.copy()
            pending += item.values() if isinstance(item, dict) else item

    def rewind() -> None:
        for container, saved in contents.values():
            container.clear()
            container.extend(saved) if isinstance(container, list) else container.update(saved)

    return rewind
