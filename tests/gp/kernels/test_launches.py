import torch

from benchmarks.launches import counting


def test_the_counter_tells_launches_from_views_and_syncs(simulated):
    x = torch.ones(4, 4).to("simulated")
    with counting() as count:
        y = (x[1:].mT.unsqueeze(0).detach() + 1).exp_()
        torch.empty_like(y)
        assert (count.launches, count.syncs) == (2, 0)
        _ = float(y.sum()), y.cpu(), y.tolist(), torch.ones(2).to("simulated"), y[y > 0], y.double()
    assert (count.launches, count.syncs) == (6, 5)
    assert simulated.hook is None
