from types import SimpleNamespace

import torch

from safefit._gp.loaders.reader import Reader
from safefit._torch.accelerator import physical_device


def test_a_card_is_known_by_its_uuid_whatever_its_index(monkeypatch):
    uuids = ["GPU-a", "GPU-b", "GPU-a"]
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid=uuids[device.index]))
    assert [physical_device(torch.device("cuda", index)) for index in range(3)] == uuids


def test_a_loader_that_pins_its_batches_still_does(monkeypatch):
    asked = []
    monkeypatch.setattr(torch.utils.data.DataLoader, "__iter__", lambda self: asked.append(self.pin_memory) or iter(()))
    for pins in (True, False):
        list(
            Reader(
                torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.ones(4)), 2, pin_memory=pins)
            ).epoch()
        )
    assert asked == [True, False]
