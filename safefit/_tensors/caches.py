"""GPyTorch's private caches, found by name so that GPyTorch need not be imported."""

from torch.nn import Module


def drop_caches(module: Module) -> None:
    """Drop what `module` itself can compute again. Attributes are only rebound, so a shallow copy is safe here."""
    attributes = vars(module)
    if "_added_loss_terms" not in attributes:  # Not a GPyTorch module.
        return
    # Each forward pass in training mode makes these anew, graph and all.
    attributes["_added_loss_terms"] = type(attributes["_added_loss_terms"]).fromkeys(attributes["_added_loss_terms"])
    # The fantasy of a variational GP is this class, and its "cache" is the only record of its pseudo-observations.
    if type(module).__name__ == "_BaseExactGP":
        return
    module._clear_cache()  # type: ignore[operator]
    if "_memoize_cache" in attributes:
        attributes["_memoize_cache"] = {}
