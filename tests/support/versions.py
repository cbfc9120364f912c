from importlib.metadata import version

import pytest
from packaging.version import Version


def has(**least):
    return all(Version(version(name)) >= Version(wanted) for name, wanted in least.items())


def needs(**least):
    return pytest.mark.skipif(not has(**least), reason=f"needs {least}")
