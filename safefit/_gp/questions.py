"""What a fit was asked, so that a checkpoint's result is never given as the answer to something else."""

import ast
import re
from typing import Any

from gpytorch import settings as gpytorch_settings

from safefit._gp.arguments import Request
from safefit._memory.identity import described
from safefit._memory.signature import signature_of

# A question maps a label to the digest of what was given. Only these may differ for the same fit to go further.
LIMITS = frozenset({"step_limit", "timeout_sec"})
_VALUES = (
    "cg_tolerance",
    "max_cg_iterations",
    "max_cholesky_size",
    "max_lanczos_quadrature_iterations",
    "max_preconditioner_size",
    "num_gauss_hermite_locs",
    "num_likelihood_samples",
    "num_trace_samples",
    "observation_nan_policy",
)

Question = dict[str, str]


def question_of(request: Request, modules: Any) -> Question:
    """Digest all that can change a fit's result, besides the model and the data that a checkpoint insists on."""
    routine, settings = request.optimizer_and_settings()
    given = settings | {
        "routine": routine,
        "closure": request.closure,
        "the closure's arguments": request.closure_kwargs,
        "further arguments": request.extras,
        "GPyTorch's settings": [getattr(gpytorch_settings, name).value() for name in _VALUES],
        "the user's modules": [_definition_of(module) for module in modules.modules()],
    }
    # Leaving out the stopping rule asks for the default one, and None for no rule at all.
    return {k: signature_of(v) for k, v in given.items() if v is not None or k == "stopping_criterion"}


def summary_of(request: Request) -> str:
    """Describe the optimiser and its settings by name, which is all that the first checkpoints recorded of them."""
    routine, settings = request.optimizer_and_settings()
    return repr(described([routine, {name: value for name, value in settings.items() if name != "callback"}]))


def changes_between(before: Question, now: Question, had_finished: bool) -> frozenset[str]:
    """Name what makes this another fit than the saved one.

    A callback mostly only watches, and its record of the fit counts in its digest. So it is named only where the
    saved result would otherwise be returned.
    """
    changed = frozenset(label for label in before.keys() | now.keys() if before.get(label) != now.get(label))
    return changed if had_finished and changed == {"callback"} else changed - {"callback"}


def changes_by_name(before: str, now: str) -> frozenset[str]:
    """Name the settings in which two results of `summary_of` differ."""
    # Infinity is the one value whose repr is no literal.
    literals = (ast.literal_eval(re.sub(r"(?<![\w'])inf(?![\w'])", "1e999", text)) for text in (before, now))
    first, second = (
        {k: repr(v) for k, v in (settings | {"routine": routine}).items()} for routine, settings in literals
    )
    return changes_between(first, second, had_finished=True)


def _definition_of(module: Any) -> list[object]:
    """The code and the plain attributes that a checkpoint's identity leaves out."""
    loss = vars(module).get("compute_custom_loss")
    if type(module).__module__.startswith(("gpytorch.", "botorch.")):
        return [loss]
    public = {name: value for name, value in vars(module).items() if name[0] != "_" and name != "training"}
    return [loss, type(module), {name: value for name, value in public.items() if isinstance(value, int | float | str)}]
