import errno
import json
import os
import pathlib
import random
import zipfile

import pytest
import torch

import safefit
from safefit._core.checkpoint import interval as pace
from safefit._core.checkpoint.file import Checkpoint
from tests.support import zoo

IDENTITY = {"model": {"depth": 3}, "data": {}}


@pytest.fixture
def path(tmp_path):
    Checkpoint(tmp_path / "a[1].ckpt", "fit", IDENTITY).save({"steps": 1}, lambda file: file.write(b"trees" * 9))
    return tmp_path / "a[1].ckpt"


def rewritten(path, payload=None, **changes):
    with zipfile.ZipFile(path) as archive:
        manifest, payload = json.loads(archive.read("manifest.json")), payload or archive.read("payload")
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("manifest.json", json.dumps(manifest | changes))
        archive.writestr("payload", payload)


def test_damage_is_refused_or_harmless(path):
    whole, chance = path.read_bytes(), random.Random(0)
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="truncated"):
            Checkpoint(path, "fit", IDENTITY).load()
    outcomes = set()
    for at in chance.sample(range(len(whole)), 200):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :])
        try:
            outcomes.add(Checkpoint(path, "fit", IDENTITY).load() == ({"steps": 1}, b"trees" * 9))
        except ValueError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


def test_a_probe_that_fails_on_a_full_disk_leaves_no_file(tmp_path, monkeypatch):
    def full(path, _):
        path.touch()
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(pathlib.Path, "write_bytes", full)
    with pytest.raises(OSError, match="cannot be written: No space"):
        Checkpoint(tmp_path / "fit.ckpt", "fit", IDENTITY)
    assert list(tmp_path.iterdir()) == []


def test_a_newer_version_is_refused(path):
    rewritten(path, version=2)
    with pytest.raises(ValueError, match="newer format version 2"):
        Checkpoint(path, "fit", IDENTITY).load()


def test_loading_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    safefit.fit_gpytorch_mll(zoo.build("plain")[1], checkpoint=tmp_path / "gp.ckpt")
    torch.save(Trap(), tmp_path / "trap")
    rewritten(tmp_path / "gp.ckpt", (tmp_path / "trap").read_bytes())
    with pytest.raises(ValueError, match="other than tensors"):
        safefit.fit_gpytorch_mll(zoo.build("plain")[1], checkpoint=tmp_path / "gp.ckpt")
    assert not (tmp_path / "sprung").exists()


def test_a_failed_write_keeps_the_last_and_warns(path):
    def fill_the_disk(file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    path.with_name(f".{path.name}.0123abcd.partial").touch()
    before, checkpoint = path.read_bytes(), Checkpoint(path, "fit", IDENTITY)
    with pytest.warns(RuntimeWarning, match="No space"):
        checkpoint.save({}, fill_the_disk)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_the_file_of_a_concurrent_fit_is_not_overwritten(tmp_path):
    first, second = (Checkpoint(tmp_path / "shared", "fit", IDENTITY) for _ in range(2))
    first.save({}, lambda file: file.write(b"first"))
    with pytest.warns(RuntimeWarning, match="another fit"):
        second.save({}, lambda file: file.write(b"second"))
    assert first.load().payload == b"first"


def test_the_file_and_its_folder_are_synced_around_the_rename(path, monkeypatch):
    seen = []
    monkeypatch.setattr(os, "fsync", lambda _: seen.append(b"newer" in path.read_bytes()))
    Checkpoint(path, "fit", IDENTITY).save({}, lambda file: file.write(b"newer"))
    assert seen == [False, True]


@pytest.mark.parametrize("name", ["missing/fit.ckpt", ".", "a[1].ckpt/below"])
def test_an_unwritable_path_fails_before_training(name, path):
    model, mll = zoo.build("plain")
    with pytest.raises(OSError, match="cannot be written"):
        safefit.train_steps(mll, torch.optim.Adam(mll.parameters()), 1, checkpoint=path.parent / name)
    with pytest.raises(OSError, match="cannot be written"):
        safefit.XGBRegressor().fit([[0], [1]], [0, 1], checkpoint=path.parent / name)
    assert model.mean_module.constant == 0


@pytest.mark.parametrize(
    "options", [{"checkpoint_every": 2}, {"checkpoint": "x", "checkpoint_every": 0}, {"checkpoint": 3}]
)
def test_bad_arguments(options):
    with pytest.raises((TypeError, ValueError), match="checkpoint"):
        safefit.fit_gpytorch_mll(zoo.build("plain")[1], **options)


@pytest.mark.parametrize("cost", [0.001, 0.5, 20])
def test_saving_by_time_takes_under_a_fiftieth(cost, monkeypatch):
    now, saves = 0.0, 0
    monkeypatch.setattr(pace, "time", type("Clock", (), {"monotonic": lambda: now}))
    timer = pace.SaveInterval("path", None)
    for step in range(20_000):
        now += 0.25
        if timer.is_due(step):
            with timer.saving(step):
                now, saves = now + cost, saves + 1
    assert saves > 1
    assert saves * cost < now / 50
