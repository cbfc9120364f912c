import torch
from hypothesis import given
from hypothesis import strategies as st

import safefit
from safefit._torch.checksum import checksum
from tests.support import zoo

CHANGES = [torch.neg, lambda x: x.flip(0), lambda x: x.roll(1), lambda x: x.nextafter(x + (x == x.max()))]


@given(
    size=st.integers(2, 3000),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    change=st.sampled_from(CHANGES),
)
def test_it_sees_any_change_and_not_the_workspace(size, dtype, change):
    values = zoo.data(size, dtype=dtype)[0][:, 0]
    others = [torch.tensor(True), torch.zeros(()).expand(1), torch.arange(3), torch.empty(0)]
    assert checksum([values, *others], 0) == checksum([values.clone(), *others], 2**30)
    assert checksum([values, *others], 0) != checksum([change(values), *others], 0)


def test_a_prediction_notices_a_change_without_copying_the_data_to_the_host(simulated):
    def note(operation, args, kwargs):
        if getattr(kwargs.get("device"), "type", None) == "cpu" and isinstance(args[0], torch.Tensor):
            copied.append(args[0].numel())

    copied, points = [], zoo.data(3, seed=1)[0]
    model = zoo.plain(*(tensor.to("simulated") for tensor in zoo.data(200)))[0]
    before = safefit.predict(model, points).mean
    model.train_targets.data.neg_()
    simulated.hook = note
    torch.testing.assert_close(safefit.predict(model, points).mean, -before)
    assert 0 < max(copied) < 200
