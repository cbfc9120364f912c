"""The private names in `parameters.py` still mean what safefit takes them to mean."""

import torch
from botorch.models.transforms import Warp
from gpytorch import constraints, kernels, priors

from safefit._gp.upstream import parameters


def test_a_modules_own_parameters_and_the_constraint_in_force():
    kernel = kernels.ScaleKernel(kernels.RBFKernel())
    assert parameters.own_parameters(kernel) == dict(kernel.named_parameters(recurse=False))
    kernel.raw_outputscale_constraint = constraints.Interval(1.0, 3.0)
    assert parameters.own_constraint(kernel, "raw_outputscale").transform(kernel.raw_outputscale) == kernel.outputscale
    assert parameters.own_constraint(torch.nn.Linear(1, 1), "weight") is None


def test_a_priors_transform():
    assert parameters.prior_transform(priors.NormalPrior(0.0, 1.0, transform=torch.log)) is torch.log
    assert parameters.prior_transform(priors.GammaPrior(1.0, 1.0)) is None


def test_a_new_warp_only_normalises_and_keeps_its_margin():
    warp, X = Warp(1, [0], eps=0.01).double(), torch.tensor([[2.0], [3.0], [6.0]]).double()
    normalised, margin = parameters.before_warping(warp, X)
    torch.testing.assert_close(margin + normalised * (1 - 2 * margin), warp(X))
    assert normalised[:, 0].tolist() == [0, 0.25, 1]
