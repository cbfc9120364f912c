"""The estimators' driver, trainer and ladder, for matrices that the caller has built."""

import math
from typing import cast

from xgboost import DMatrix

from safefit._boosting.data.datasets import Datasets
from safefit._boosting.data.encoding import CategoryEncoder
from safefit._boosting.driver import Driver, Trainer
from safefit._boosting.local import LocalTrainer
from safefit._boosting.native import matrices
from safefit._boosting.planning import survey
from safefit._boosting.planning.footprint import Shape
from safefit._boosting.planning.ladder import Ladder
from safefit._boosting.planning.trees import TreeParams
from safefit._boosting.upstream import Keywords
from safefit._core.memory.sizes import Limit

# These are part of the format of a checkpoint.
_NATIVE_FIT, _EVALUATED, _CHECKSUM = "XGBoost train", "evaluation sets", "checksum of matrix {}"


class _Matrices:
    """Stands for `Datasets`. `sources` are the distinct matrices, the one to train on first."""

    streamed = ranking = False
    device_bytes, encoder, warnings = 0, CategoryEncoder({}), ()

    def __init__(self, arguments: Keywords) -> None:
        self.arguments = arguments
        named = list(arguments["evals"])
        self.sources = list({id(each): each for each in (arguments["X"], *(matrix for matrix, _ in named))}.values())
        if not all(isinstance(each, DMatrix) for each in self.sources):
            raise TypeError("The data must be in a DMatrix.")
        self.evaluated = [[self.sources.index(matrix), name] for matrix, name in named]


class _NativeLadder(Ladder):
    """Plans for the matrices as they are or, if the arguments have a count of `folds_at_once`, for slices of one."""

    def _read(self) -> Datasets:
        self._matrices = _Matrices(self._arguments)
        return cast(Datasets, self._matrices)

    @property
    def _feature_types(self) -> list[str]:
        matrix = self._arguments["X"]
        return [] if matrices.is_quantised(matrix) else matrix.feature_types or []

    def _tree_params(self) -> TreeParams:
        matrix, base = self._arguments["X"], self._arguments.get("xgb_model")
        targets, weighted = max(1, matrix.get_label().size // max(1, matrix.num_row())), matrix.get_weight().size > 0
        trees = survey.tree_params(self._estimator, (), targets, weighted, base)
        trees = trees._replace(count_name=trees.count_name.replace("n_estimators", "num_boost_round"))
        if (folds := self._arguments.get("folds_at_once")) is None:
            return trees
        return trees._replace(boosters=folds, returns_model=False, may_stop=trees.may_stop or folds > 1)

    def _bounded_shapes(self) -> list[Shape]:
        return self._as_trained([matrices.bounded_shape(each, self._trees.max_bin) for each in self._matrices.sources])

    def _counted_shapes(self, chunk_bytes: int) -> list[Shape]:
        train, *others = self._matrices.sources  # The others are only predicted on, so their rows say enough.
        shapes = [matrices.bounded_shape(each, self._trees.max_bin) for each in others]
        return self._as_trained([matrices.counted_shape(train, self._trees.max_bin, chunk_bytes), *shapes])

    def _as_trained(self, shapes: list[Shape]) -> list[Shape]:
        if "shares" not in self._arguments:
            return shapes
        matrix = self._arguments["X"]
        # A slice copies each value with its column, and each row's offset, labels and weight.
        size = 8 * matrix.num_nonmissing() + matrix.num_row() * (16 + 4 * self._trees.targets)
        size += 4 * matrix.get_base_margin().size + 64 * matrix.num_col()
        return [
            shapes[0].share(share)._replace(kept_bytes=math.ceil(share * size), whole_bytes=int(2 * share * size))
            for share in self._arguments["shares"]
        ]


class _NativeTrainer(LocalTrainer):
    kind, ladder_type = _NATIVE_FIT, _NativeLadder

    def data_identity(self) -> Keywords:
        data = _Matrices(self._arguments)
        checksums = {_CHECKSUM.format(at): matrices.checksums_of(each) for at, each in enumerate(data.sources)}
        return {_EVALUATED: data.evaluated, **checksums}


class NativeDriver(Driver):
    """Fits a `NativeCall`. Among the arguments, `X` is the matrix to train on, and `evals` are as in `train`."""

    def _trainer(self, limit: Limit) -> Trainer:
        return _NativeTrainer(self._estimator, self._upstream_fit, self._arguments, limit, self._run)
