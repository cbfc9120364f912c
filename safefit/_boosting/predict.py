"""An XGBoost estimator's predictions, in chunks."""

from typing import Any

import numpy as np

from safefit._boosting.boosters import drop_buffers
from safefit._memory.backoff import Chunks
from safefit._memory.host import HOST
from safefit._memory.rows import Prediction, as_table, rows_of
from safefit._memory.run import Run
from safefit._memory.sizes import MIB, Limit

# A chunk may be converted twice on its way in, and its margins are copied on their way out.
_BYTES_A_VALUE = 24
_LARGEST_CHUNK = 64 * MIB


def predict_in_chunks(model: Any, X: Any, limit: Limit, progress: bool | str) -> Prediction:
    booster, table = model.get_booster(), as_table(X)
    table = table.tocsr() if hasattr(table, "tocsr") else table
    if len(table.shape) != 2 or table.shape[1] != booster.num_features():
        raise ValueError(f"X has shape {tuple(table.shape)}, but the model takes {booster.num_features()} columns.")
    row = _BYTES_A_VALUE * (table.shape[1] + getattr(model, "n_classes_", 1))
    with Run(HOST, limit, tidy=lambda: drop_buffers(booster), progress=progress) as run:
        assert run.budget is not None
        chunks, mean = Chunks(run, min(run.budget, _LARGEST_CHUNK) // row, row), None
        for start, part in chunks.map(table.shape[0], lambda *span: model.predict(rows_of(table, *span))):
            part = part.get() if hasattr(part, "get") else part  # CuPy's way to the host.
            mean = np.empty((table.shape[0], *part.shape[1:]), part.dtype) if mean is None else mean
            mean[start : start + len(part)] = part
        if mean is None:
            mean = model.predict(np.zeros((1, table.shape[1]), np.float32), validate_features=False)[:0]
    return Prediction(mean, None)
