import pytest

pytest.importorskip("xgboost")
