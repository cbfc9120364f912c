"""The drop-ins for BoTorch's optimisers of acquisition functions."""

from safefit._gp.acquisition.dropins import (
    optimize_acqf,
    optimize_acqf_discrete,
    optimize_acqf_list,
    optimize_acqf_mixed,
    optimize_acqf_mixed_alternating,
)

__all__ = [
    "optimize_acqf",
    "optimize_acqf_discrete",
    "optimize_acqf_list",
    "optimize_acqf_mixed",
    "optimize_acqf_mixed_alternating",
]
