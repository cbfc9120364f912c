"""The callback that counts rounds, and holds trees of unknown size to the budget."""

import json

from xgboost import Booster
from xgboost.callback import TrainingCallback

from safefit._boosting.callbacks import EvalsLog
from safefit._boosting.planning.footprint import DEFAULT_CACHE, Route
from safefit._boosting.planning.room import Room
from safefit._boosting.planning.trees import Bytes
from safefit._core.memory.host import HOST
from safefit._core.memory.sizes import format_bytes
from safefit._core.run import Run

_NEXT_ROUND = 1.5  # Room is kept for a round this many times as large as the last.


class Guard(TrainingCallback):
    """Counts the rounds in `run` and, if there is a `room`, keeps them inside it. It must be the first callback.

    Where the largest round would not fit, `max_leaves` is set to what would, or `max_depth` for "exact". A tree that
    stays below that bound is the tree that would have grown without it. One that reaches it is not, so the attempt
    ends in the room's refusal. A fit that is merely running out of room ends between two rounds, with a warning.

    Args:
        taken: The trees that the fit starts with.
        retries: Whether the fit can start again, on a leaner route.
        stop_at: The round at which an earlier attempt outgrew the room.

    Attributes:
        roomier: After a refusal, a route on which the fit would get further.
        outgrown_at: After a refusal, how many rounds before it are worth having.
    """

    def __init__(
        self, run: Run, rounds: int, room: Room | None, taken: Bytes, retries: bool = False, stop_at: int | None = None
    ) -> None:
        if room and taken.total > room.size:
            raise room.refusal()
        self._run, self._rounds, self._room, self._retries, self._stop_at = run, rounds, room, retries, stop_at
        self._at_first = taken, run.steps
        self.roomier: Route | None = None
        self.outgrown_at: int | None = None

    def before_training(self, model: Booster) -> Booster:
        """Start afresh, as each fold of a cross-validation does."""
        self._taken, self._run.steps = self._at_first
        self._histograms = self._unmeasured = self._last_bytes = self._last_leaves = 0
        self._uncapped: dict[str, int] = {}  # During a round that is capped, the parameters as they were.
        self._allowed: int | None = None  # The leaves for a round that has to be measured as soon as it ends.
        return model

    def before_iteration(self, model: Booster, epoch: int, evals_log: EvalsLog) -> bool:
        if (room := self._room) is None:
            return False
        if epoch != self._stop_at and self._prepare(room, model, epoch):
            return False
        self._run.end("stopped", "more trees would outgrow the budget")
        self._run.fall_back(
            f"Training stopped after {epoch:,} of {self._rounds:,} rounds: more trees would outgrow the "
            f"{format_bytes(room.size)} that the budget leaves them. {room.refusal().remedy}"
        )
        return True

    def after_iteration(self, model: Booster, epoch: int, evals_log: EvalsLog) -> bool:
        self._unmeasured += 1
        if (room := self._room) and (allowed := self._allowed):
            if was_capped := bool(self._uncapped):
                model.set_param(self._uncapped)
            self._uncapped, is_measured = {}, self._measure(room, model)
            was_held_back = was_capped and self._last_leaves >= allowed
            if was_held_back or not is_measured or not self._has_room(room, 0):
                self._look_for_room(room, epoch, allowed + 1 if was_held_back else self._last_leaves)
                raise room.refusal()
        # The loss is the last metric on the last evaluation set, which is the one that early stopping follows.
        score = list(list(evals_log.values())[-1].values())[-1][-1] if evals_log else None
        self._run.advance(None if score is None else float(score[0] if isinstance(score, tuple) else score))
        return False

    def after_training(self, model: Booster) -> Booster:
        if self._room:
            HOST.trim()  # XGBoost now saves and loads the model.
        return model

    def _prepare(self, room: Room, model: Booster, epoch: int) -> bool:
        """Make the next round fit, and say whether it can."""
        if self._unmeasured and not self._has_room_for_largest(room):
            self._measure(room, model)
        self._allowed = None
        if self._has_room_for_largest(room):
            return True
        allowed = room.leaves_allowed(self._taken, self._histograms)
        is_capped = allowed < room.most_leaves
        is_cramped = is_capped and allowed <= max(2, self._last_leaves)
        if is_cramped or not self._has_room(room, int(_NEXT_ROUND * self._last_bytes)):
            self._look_for_room(room, epoch, max(3, self._last_leaves + 1))
            if self.roomier or not self.outgrown_at:
                raise room.refusal()
            self.outgrown_at = None
            return False
        if is_capped:
            self._cap(room, model, allowed)
        self._allowed = allowed
        return True

    def _cap(self, room: Room, model: Booster, leaves: int) -> None:
        """Hold the next round to this many leaves, unless a callback has set a bound of its own that does."""
        trees = room.fit.trees
        current: dict[str, str] = {}
        json.loads(_boosters(model)[0].save_config(), object_hook=current.update)
        name, bound = ("max_leaves", leaves) if trees.has_histograms else ("max_depth", leaves.bit_length() - 1)
        if trees.has_histograms and trees.given_cache is None:
            model.set_param("max_cached_hist_node", str(min(leaves, room.route.cache or DEFAULT_CACHE)))
        if not 0 < int(current[name]) <= bound:
            self._uncapped = {name: int(current[name])}
            model.set_param(name, str(bound))

    def _has_room_for_largest(self, room: Room) -> bool:
        """Tell whether the next round fits whatever it grows, if those that were not measured grew all they could."""
        largest = room.fit.largest_model(self._unmeasured + 1)
        return room.histograms(room.most_leaves) + self._taken.total + largest <= room.size

    def _has_room(self, room: Room, more: int) -> bool:
        """Tell whether the trees so far can be saved. The room is from an estimate that errs high, so measure too."""
        is_inside = self._histograms + self._taken.total + more <= room.size
        return is_inside or self._has_measured_room(self._taken.saving + more)

    def _has_measured_room(self, size: int) -> bool:
        HOST.trim()
        return self._run.has_room_for(size)

    def _measure(self, room: Room, model: Booster) -> bool:
        """Size the rounds that are not yet counted, unless there is no room even for that."""
        trees, size, leaves = room.fit.trees, Bytes(), 0
        for booster in _boosters(model):
            new = booster[booster.num_boosted_rounds() - self._unmeasured :]
            spare = room.size - max(self._histograms, room.histograms(self._allowed or 1)) - self._taken.resident
            if self._allowed and trees.round_of(self._allowed, room.levels).total > spare:
                cost = trees.cost_of_measuring(new, room.fit.train.levels)
                if 2 * cost > spare and not self._has_measured_room(cost):
                    self._last_bytes, self._last_leaves = 2 * cost, self._allowed
                    return False
            own, most = trees.measured(new.save_raw("ubj"), room.levels)
            size, leaves = size.plus(own if trees.returns_model else Bytes(own.resident)), max(leaves, most)
        # A tree makes fewer than two histograms for each leaf, and their buffer never shrinks.
        held = room.histograms(min(2 * leaves, self._allowed or room.most_leaves))
        self._taken, self._histograms = self._taken.plus(size), max(self._histograms, held)
        self._last_bytes, self._last_leaves, self._unmeasured = size.total // self._unmeasured, leaves, 0
        return True

    def _look_for_room(self, room: Room, epoch: int, leaves: int) -> None:
        self.outgrown_at = epoch if room.fit.trees.returns_model else 0
        remaining = 1 if room.fit.trees.may_stop else self._rounds - epoch - 1
        model = min(room.fit.largest_model(), self._taken.total + remaining * self._last_bytes)
        self.roomier = room.roomier(min(leaves, room.most_leaves), model) if self._retries else None


def _boosters(model: Booster) -> list[Booster]:
    """List the boosters behind what a callback is given. That of `cv` stands for one in each fold."""
    return [model] if isinstance(model, Booster) else [fold.bst for fold in model.cvfolds]
