"""The inputs that a model takes: their width, the names of their columns, and the axis of their rows."""

from collections.abc import Iterable

from gpytorch.models import GP, ApproximateGP
from gpytorch.variational import AdditiveGridInterpolationVariationalStrategy
from torch import Tensor, nn

from safefit._gp.upstream.private import raw_train_inputs

# The attribute of a GP that was fitted from frames: a list of strings, so that its pickle needs no other library.
NAMES = "feature_names_in_"

_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_FOR_SEQUENCES_AND_IMAGES = (*_EMBEDDINGS, nn.modules.conv._ConvNd, nn.RNNBase, nn.MultiheadAttention)


def column_names(model: nn.Module) -> list[str] | None:
    """List the names of the columns that the GPs in `model` were fitted on, if they were fitted from frames."""
    found = {tuple(vars(module)[NAMES]) for module in model.modules() if NAMES in vars(module)}
    if len(found) > 1:
        raise ValueError(
            f"The GPs in this model were fitted on different columns ({' and '.join(map(str, sorted(found)))}), so "
            "no one frame suits them all. Use each of them by itself."
        )
    return list(found.pop()) if found else None


def widths_of(model: GP) -> list[int]:
    """List the numbers of columns that the model takes, or none if they cannot be known."""
    if not _is_gp(model):
        return []
    if members := getattr(model, "models", None):
        return widths_of(members[0])
    transforms: Iterable[nn.Module] = getattr(getattr(model, "input_transform", None), "modules", list)()
    if any(not getattr(transform, "transform_on_train", True) for transform in transforms):
        return []  # It may add columns to test points only.
    if hasattr(model, "num_non_task_features"):
        return [model.num_non_task_features, model.num_non_task_features + 1]
    if (raw := raw_train_inputs(model)) is not None:
        return [raw.size(-1)]
    if inputs := getattr(model, "train_inputs", None):
        return [inputs[0].size(-1)] if inputs[0].dim() > 1 else []
    inner = model if isinstance(model, GP) else getattr(model, "model", model)
    reshapes = type(getattr(model, "input_transform", None)).__name__ not in ("NoneType", "Normalize")
    if reshapes or type(inner).__call__ is not ApproximateGP.__call__ or any(map(_picks_columns, inner.modules())):
        return []
    points = [getattr(module, "inducing_points", None) for module in inner.modules()]
    widths = [tensor.size(-1) for tensor in points if isinstance(tensor, Tensor)]
    return widths if len(widths) == 1 else []


def takes_tokens(model: nn.Module) -> bool:
    """Tell whether integer inputs have to stay integers, for an embedding that comes before the GP."""
    return _has_network_first(model) and any(isinstance(module, _EMBEDDINGS) for module in model.modules())


def takes_any_length(model: nn.Module) -> bool:
    """Tell whether a network before the GP reads sequences or images, whose size may differ from batch to batch."""
    return _has_network_first(model) and any(isinstance(each, _FOR_SEQUENCES_AND_IMAGES) for each in model.modules())


def has_rows_first(model: nn.Module) -> bool:
    """Tell whether inputs of three or more axes have their rows first, as for a network, and not as for a GP."""
    return not _is_gp(model) or takes_any_length(model)


def _is_gp(model: object) -> bool:
    return isinstance(model, GP) or hasattr(model, "posterior")


def _has_network_first(model: nn.Module) -> bool:
    return not _is_gp(model) or (
        isinstance(model, ApproximateGP) and type(model).__call__ is not ApproximateGP.__call__
    )


def _picks_columns(module: nn.Module) -> bool:
    is_additive = isinstance(module, AdditiveGridInterpolationVariationalStrategy)
    return is_additive or getattr(module, "active_dims", None) is not None
