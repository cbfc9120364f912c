import copy
import io
import pickle

import pytest
import torch
from torch import nn

import safefit
from tests.support import zoo
from tests.support.tools import allocated, python
from tests.support.versions import needs


def briefly_trained(name, device):
    model, mll = zoo.build(name, device)
    for _ in safefit.train_steps(mll, torch.optim.SGD(mll.parameters(), lr=0.01), 2, **zoo.loader_for(name)):
        pass
    mll.eval()
    return model


@pytest.mark.parametrize("name", zoo.EVERY)
def test_a_model_that_has_predicted_leaves_the_device_whole(name, device):
    if name == "pairwise":
        briefly_trained(name, device)  # Older releases of BoTorch keep a few constants for each device.
    before = allocated(device, collect=True)
    model = briefly_trained(name, device)
    expected = zoo.predict(model, device)
    assert allocated(device) > before

    assert safefit.to_cpu(model) is model

    assert allocated(device) == before
    torch.testing.assert_close(zoo.predict(model), expected)
    model.train()
    torch.testing.assert_close(zoo.predict(model), expected)


@pytest.mark.parametrize("name", zoo.EVERY)
def test_a_copy_is_independent_and_can_be_stored(name, device):
    model = briefly_trained(name, device)
    expected = zoo.predict(model, device)

    twin = safefit.to_cpu(model, copy=True)

    stored = io.BytesIO()
    torch.save(twin, stored)
    stored.seek(0)
    for loaded in (pickle.loads(pickle.dumps(twin)), torch.load(stored, weights_only=False), twin):
        torch.testing.assert_close(zoo.predict(loaded), expected)
    assert b"safefit." not in pickle.dumps(twin)
    with torch.no_grad():
        for parameter in twin.parameters():
            parameter.add_(1)
    model.train()
    torch.testing.assert_close(zoo.predict(model, device), expected)


def test_control_module_cpu_leaves_tensors_behind(device):
    before = allocated(device, collect=True)
    model, _ = zoo.build("normalized", device)
    zoo.predict(model, device)
    model.cpu()
    assert allocated(device, collect=True) > before


def test_a_fantasy_model_keeps_its_observations(device):
    model, _ = zoo.build("normalized", device)
    zoo.predict(model, device)
    X, Y = zoo.data(3, seed=2)
    fantasy = model.condition_on_observations(X.to(device), Y.to(device) + 1)
    expected = zoo.predict(fantasy, device)
    torch.testing.assert_close(zoo.predict(safefit.to_cpu(fantasy, copy=True)), expected)


def test_a_pickle_holds_no_caches():
    model, _ = zoo.BOTORCH["single task"](*zoo.data(400))
    fresh = len(pickle.dumps(model))
    with torch.no_grad():
        zoo.predict(model)
    assert len(pickle.dumps(model)) > 50 * fresh
    assert len(pickle.dumps(safefit.to_cpu(model))) < 1.2 * fresh


@pytest.mark.parametrize("as_copy", [False, True])
def test_shared_parts_stay_shared(as_copy, device):
    model, mll = zoo.build("sgpr", device)
    network = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).to(device)
    network[1].weight = network[0].weight

    moved = safefit.to_cpu({"gp": (model, mll), "rest": [network, "a label"]}, copy=as_copy)

    (new_model, new_mll), new_network = moved["gp"], moved["rest"][0]
    assert new_mll.model is new_model
    assert new_model.covar_module.likelihood is new_model.likelihood
    assert (new_model.likelihood is not model.likelihood) == as_copy
    assert new_network[0].weight is new_network[1].weight
    assert new_network[0].weight.device.type == "cpu"
    assert (network[0].weight.device == device) == as_copy


def test_the_callers_own_training_data_stays_where_it_is(device):
    X, Y = (tensor.to(device) for tensor in zoo.data())
    model = safefit.to_cpu(zoo.plain(X, Y)[0])
    assert (X.device, model.train_inputs[0].device.type) == (device, "cpu")


class Hoarder(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.layer = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)).to(device)
        self.nested = {"scales": [(torch.full((2,), 2.0, device=device),)]}
        self.where = device
        shift = torch.ones(2, device=device)
        self.shifted = lambda x: x + shift

    def forward(self, x):
        return self.shifted(self.layer(x.to(self.where))) * self.nested["scales"][0][0]


@pytest.mark.parametrize("as_copy", [False, True])
def test_tensors_are_found_in_containers_closures_and_parametrisations(as_copy, device):
    module, x = Hoarder(device), torch.rand(3, 2)
    expected = module(x).detach().cpu()
    torch.testing.assert_close(safefit.to_cpu(module, copy=as_copy)(x), expected)


def test_an_optimiser_still_holds_the_moved_parameters(device):
    module = nn.Linear(2, 1).to(device)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
    safefit.to_cpu(module)
    assert optimizer.param_groups[0]["params"][0] is module.weight


def test_a_scripted_module_is_copied():
    scripted = torch.jit.script(nn.Linear(2, 1))
    twin = safefit.to_cpu(scripted, copy=True)
    assert torch.equal(twin.weight, scripted.weight)
    assert twin.weight.data_ptr() != scripted.weight.data_ptr()


@needs(botorch="0.18")
def test_control_upstream_cannot_pickle_or_copy_these():
    with pytest.raises((AttributeError, pickle.PicklingError)):
        pickle.dumps(zoo.build("multi-task")[0])
    model = zoo.build("sgpr")[0]
    assert copy.deepcopy(model).covar_module.likelihood is model.likelihood


def test_stored_models_open_in_a_process_without_safefit(tmp_path):
    models = [safefit.to_cpu(briefly_trained(name, "cpu")) for name in ("multi-task", "kronecker")]
    (tmp_path / "models").write_bytes(pickle.dumps(models))
    code = """
        import pickle, sys
        sys.modules["safefit"] = None
        for model in pickle.load(open("models", "rb")):
            print(sum(float(prior.log_prob(get(module)).sum()) for _, module, prior, get, _ in model.named_priors()))
    """
    expected = [sum(p.log_prob(get(m)).sum().item() for _, m, p, get, _ in model.named_priors()) for model in models]
    assert list(map(float, python(code, cwd=tmp_path).split())) == pytest.approx(expected)


@pytest.mark.parametrize("function", [safefit.to_cpu, safefit.release])
@pytest.mark.parametrize("item", [None, 3, "model", object(), [1, 2], torch.ones(2), nn.Linear])
def test_other_objects_are_refused(function, item):
    with pytest.raises(TypeError, match="takes a GP"):
        function(item)
