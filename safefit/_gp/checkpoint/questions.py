"""What a fit was asked, so that a checkpoint's result is never given as the answer to something else."""

import ast
import re
from collections.abc import Mapping
from typing import Any

from gpytorch import settings as gpytorch_settings
from torch.nn import Module

from safefit._core.checkpoint.identity import described
from safefit._core.checkpoint.signature import signature_of
from safefit._gp.arguments import Request
from safefit._gp.upstream.view import ModelView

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


def question_of(request: Request, view: ModelView) -> Question:
    """Digest all that can change a fit's result, besides the model and the data that a checkpoint insists on."""
    given = request.settings | {
        "routine": request.routine,
        "closure": request.closure,
        "the closure's arguments": request.closure_kwargs,
        "further arguments": request.extras,
        "GPyTorch's settings": [getattr(gpytorch_settings, name).value() for name in _VALUES],
        "the user's modules": [_definition_of(module) for module in view.modules().modules()],
    }
    # Leaving out the stopping rule asks for the default one, and None for no rule at all.
    return {k: signature_of(v) for k, v in given.items() if v is not None or k == "stopping_criterion"}


def summary_of(request: Request) -> str:
    """Describe the optimiser and its settings by name, which is all that the first checkpoints recorded of them."""
    return repr(described([request.routine, {k: v for k, v in request.settings.items() if k != "callback"}]))


def changes_since(saved: Mapping[str, Any], question: Question, summary: str) -> frozenset[str]:
    """Name what makes this another fit than the one whose outcome, finished or not, is `saved`.

    A callback mostly only watches, and its record of the fit counts in its digest. So it is named only where the
    saved result would otherwise be returned.
    """
    if "question" in saved:
        before, now = saved["question"], question
    else:  # What 0.1.0 did not record counts as unchanged.
        before, now = (_settings_in(text) if "asked" in saved else {} for text in (saved.get("asked", ""), summary))
    changed = frozenset(label for label in before.keys() | now.keys() if before.get(label) != now.get(label))
    return changed if "asked" in saved and changed == {"callback"} else changed - {"callback"}


def _settings_in(summary: str) -> Question:
    # Infinity is the one value whose repr is no literal.
    routine, settings = ast.literal_eval(re.sub(r"(?<![\w'])inf(?![\w'])", "1e999", summary))
    return {name: repr(value) for name, value in (settings | {"routine": routine}).items()}


def _definition_of(module: Module) -> list[object]:
    """List the code and the plain attributes that a checkpoint's identity leaves out."""
    loss = vars(module).get("compute_custom_loss")
    if type(module).__module__.startswith(("gpytorch.", "botorch.")):
        return [loss]
    public = {name: value for name, value in vars(module).items() if name[0] != "_" and name != "training"}
    return [loss, type(module), {name: value for name, value in public.items() if isinstance(value, int | float | str)}]
