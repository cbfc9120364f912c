"""`predict`, for the models of whichever frameworks the process has loaded."""

from typing import Any, cast

from safefit._memory.rows import Prediction
from safefit._memory.sizes import MemoryLimit, parse_limit
from safefit._memory.tracebacks import unpinning
from safefit._models import loaded_classes


@unpinning
def predict(
    model: Any,
    X: Any,
    observation_noise: bool = False,
    variance: bool = True,
    memory_limit: MemoryLimit = None,
    *,
    progress: bool | str = "auto",
) -> Prediction:
    """The mean and the marginal variance at any number of points, computed in chunks and with no graph.

    The factorisation of an exact GP is kept for the next call, until `release` or a change of parameters or data.

    Args:
        model: A BoTorch or GPyTorch model, its MLL, a module that wraps a GP, or an XGBoost estimator.
        X: A tensor on any device, an array, a memmap or a DataFrame. A tuple, for a GP with several inputs.
        observation_noise: Whether to add the likelihood's noise.
        variance: Pass False to skip the variance.
        memory_limit: Extra working memory that the call may take, besides the results.
        progress: Whether to show a progress bar. "auto" shows it in terminals and notebooks, for long calls.

    Returns:
        An object with `mean` and `variance`. For a GP they are CPU tensors in the shapes that `posterior(X)`, or else
        `model(X)`, gives. For XGBoost, `mean` is the array that `model.predict(X)` gives, and `variance` is None.
    """
    limit = parse_limit(memory_limit)
    if not isinstance(observation_noise, bool):
        raise TypeError("observation_noise must be True or False. Add a noise of your own to the variance afterwards.")
    if isinstance(model, loaded_classes("xgboost.XGBModel")):
        from safefit._boosting.predict import predict_in_chunks

        return predict_in_chunks(model, X, limit, progress)
    gps = loaded_classes("gpytorch.Module", "botorch.models.model.Model")
    if isinstance(model, loaded_classes("torch.nn.Module")) and any(
        isinstance(p, gps) for p in cast(Any, model).modules()
    ):
        from safefit._gp.prediction.predict import predict_gp

        return predict_gp(model, X, observation_noise, variance, limit, progress)
    raise TypeError(f"safefit.predict takes a GP, its MLL or an XGBoost estimator, not a {type(model).__name__}.")
