import torch
from botorch.models import SingleTaskGP
from botorch.models.transforms import Log, Power
from botorch.models.transforms.outcome import ChainedOutcomeTransform
from botorch.posteriors import GPyTorchPosterior

from safefit._gp.upstream.posteriors import gaussian_in
from tests.support import zoo


def test_a_transformed_posterior_is_its_gaussian_and_then_its_transforms():
    X, Y = zoo.data()
    model = SingleTaskGP(X, (Y + 3).exp(), outcome_transform=ChainedOutcomeTransform(log=Log(), power=Power(2)))
    posterior, base = model.posterior(X[:4] / 2), torch.randn(3, 4, dtype=X.dtype)
    gaussian, (first, second) = gaussian_in(posterior)
    ours = second(first(gaussian.rsample(base_samples=base).unsqueeze(-1)))
    torch.testing.assert_close(ours, posterior.rsample_from_base_samples(torch.Size([3]), base))


def test_a_subclass_is_not_taken_for_its_distribution():
    gaussian = zoo.build("single task")[0].posterior(zoo.data(3, seed=1)[0]).distribution
    assert gaussian_in(type("Own", (GPyTorchPosterior,), {})(gaussian)) == (None, [])
