import pytest

import safefit


@pytest.fixture(autouse=True)
def _uninstalled():
    yield
    safefit.uninstall()
