"""A BayBE campaign over 100,000 discrete candidates."""

import numpy as np
import torch
from baybe import Campaign
from baybe.parameters import NumericalDiscreteParameter
from baybe.searchspace import SearchSpace
from baybe.targets import NumericalTarget


def measured(points):
    return points.assign(gain=-((points[list("abcde")] - [0.2, 0.8, 0.4, 0.6, 0.3]) ** 2).sum(axis=1))


def discrete():
    torch.manual_seed(0)
    space = SearchSpace.from_product([NumericalDiscreteParameter(name, np.linspace(0, 1, 10)) for name in "abcde"])
    campaign = Campaign(space, NumericalTarget("gain").to_objective())
    campaign.add_measurements(first := measured(space.discrete.exp_rep.sample(40, random_state=0)))
    chosen = measured(campaign.recommend(batch_size=1))
    return {"candidates": len(space.discrete.exp_rep), "first": first["gain"].max(), "best": chosen["gain"].max()}
