from functools import partial

import pytest

from compress.optimizing.judging import Judge
from compress.optimizing.tuning import Tuning
from tests.optimizing.machines import latencies_by_size


@pytest.fixture
def by_size(monkeypatch, no_page):
    """Files and layers take as long as they are large. Only long strides are tried, which keeps searches short."""
    monkeypatch.setattr(Judge, "latencies_ms", latencies_by_size)
    monkeypatch.setattr("compress.optimizing.timing._time_layer", lambda _, __, wide, deep, *___: wide * deep / 1e4)
    monkeypatch.setattr("compress.optimizing.regions.layer_times_ms", lambda *_: [])
    monkeypatch.setattr("compress.optimizing.strategy.Tuning", partial(Tuning, least_gain=0.7))
