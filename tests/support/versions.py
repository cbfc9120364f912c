from importlib.metadata import distributions

import pytest
from packaging.version import Version


def has(**least):
    """Whether each is installed in this version or a later one, under its own name or as a build for the CPU."""

    def versions(name):
        return [Version(each.version) for own in (name, f"{name}-cpu") for each in distributions(name=own)]

    return all(any(found >= Version(wanted) for found in versions(name)[:1]) for name, wanted in least.items())


def needs(**least):
    return pytest.mark.skipif(not has(**least), reason=f"needs {least}")
