"""`predict`, for the models of whichever frameworks the process has loaded."""

from safefit._api.frameworks import frameworks_for
from safefit._core.memory.sizes import MemoryLimit, parse_limit
from safefit._core.reporting.results import Prediction
from safefit._core.tracebacks import unpinning
from safefit._tables.pipelines import taken_apart


@unpinning
def predict(
    model: object,
    X: object,
    observation_noise: bool = False,
    variance: bool = True,
    memory_limit: MemoryLimit = None,
    *,
    progress: bool | str = "auto",
    method: str | None = None,
    out: object = None,
) -> Prediction:
    """Compute the mean and the marginal variance at any number of points, in chunks and with no graph.

    The factorisation of an exact GP is kept for the next call, until `release` or a change of parameters or data.

    Args:
        model: A BoTorch or GPyTorch model, its MLL, or a module that wraps a GP. Or an XGBoost estimator, a
            Booster, or a Pipeline or fitted search that ends in one.
        X: A tensor on any device, an array, a memmap or a DataFrame. A tuple, for a GP with several inputs.
            For XGBoost, also files, batches and whatever else `fit` takes.
        observation_noise: Whether to add the likelihood's noise.
        variance: Pass False to skip the variance.
        memory_limit: Extra working memory that the call may take, besides the results.
        progress: Whether to show a progress bar. "auto" shows it in terminals and notebooks, for long calls.
        method: For XGBoost: "predict_proba", "margin", "contributions" (SHAP values, then the bias) or "apply".
        out: For XGBoost, an array or a memmap of the result's shape, which is filled and returned as `mean`.

    Returns:
        A `Prediction`. For a GP, `mean` and `variance` are CPU tensors in the shapes that `posterior(X)`, or else
        `model(X)`, gives. For XGBoost, `mean` is the array that `model.predict(X)` or `method` gives, and
        `variance` is None.

    Raises:
        MemoryBudgetError: If not even one point fits in the limit.
        ValueError: If X lacks a column of the model's, or is not finite.

    Example:
        mean = safefit.predict(model, np.load("X.npy", mmap_mode="r"), variance=False, memory_limit="256M").mean
    """
    limit = parse_limit(memory_limit)
    if not isinstance(observation_noise, bool):
        raise TypeError("observation_noise must be True or False. Add a noise of your own to the variance afterwards.")
    for framework in frameworks_for(taken_apart(model)[1]):
        made = framework.predict(model, X, observation_noise, variance, limit, progress, method, out)
        if made is not None:
            return made
    raise TypeError(
        "safefit.predict takes a GP, its MLL, an XGBoost estimator, a Booster, or a Pipeline or fitted search that "
        f"ends in one of the last two, not a {type(model).__name__}."
    )
