import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from compress.config.training import TrackSettings
from compress.training.checkpointer import TrackedWeights
from compress.training.tracker import FRONT_SIZE, Entry, Tracker

HISTORIES = st.lists(
    st.tuples(st.sampled_from([0, 0.25, 0.5, 0.75]), st.integers(0, 9).map(float), st.booleans()), max_size=60
).map(lambda rows: [Entry(step, *row) for step, row in enumerate(rows)])
ORDERS = {
    "targets": lambda e, sign: (e.meets_targets, sign * e.metric),
    "metric": lambda e, sign: sign * e.metric,
    "sparsity": lambda e, sign: (e.sparsity, sign * e.metric),
}


def tracked(entries, higher_is_better=True, **settings):
    tracker = Tracker(TrackSettings(**settings), higher_is_better)
    for entry in entries:
        tracker.push(entry)
    return tracker


@given(HISTORIES, st.integers(1, 6), st.sampled_from(sorted(ORDERS)), st.sampled_from([1, -1]))
def test_the_ranking_and_the_front_equal_a_full_sort(entries, keep, order, sign):
    tracker = tracked(entries, sign > 0, keep=keep, order=order)
    assert tracker.ranked() == sorted(entries, key=lambda entry: ORDERS[order](entry, sign), reverse=True)[:keep]
    points = {(entry.sparsity, sign * entry.metric) for entry in entries}
    front = sorted(p for p in points if not any(q != p and q[0] >= p[0] and q[1] >= p[1] for q in points))
    assert [(entry.sparsity, sign * entry.metric) for entry in tracker.front] == front


def test_neither_the_dense_epoch_nor_a_collapsed_one_wins():
    dense, near, collapsed, good = (
        Entry(1, 0, 95, False),
        Entry(2, 0.8, 91, False),
        Entry(3, 0.9, 10, True),
        Entry(4, 0.9, 88, True),
    )
    assert tracked([dense, near, collapsed, good]).best == good
    assert tracked([dense, near, collapsed, good], floor=90).best == near


def test_the_front_is_bounded_and_keeps_its_ends():
    front = tracked(Entry(step, step / 5000, -step, False) for step in range(5000)).front
    assert len(front) == FRONT_SIZE and (front[0].step, front[-1].step) == (0, 4999)


@pytest.mark.parametrize("settings", [{}, {"floor": 5}, {"order": "sparsity", "floor": 5}])
@given(HISTORIES, st.integers(1, 4), st.integers(1, 30))
def test_the_device_loses_no_weights_that_the_tracker_keeps(settings, entries, keep, drain_every):
    weights, held = torch.zeros(3), {}
    tracker, tracked_weights = tracked([], keep=keep, **settings), TrackedWeights([weights], keep + 1)
    for entry in entries:
        weights.fill_(entry.step)
        sparsity, metric = torch.tensor([entry.sparsity, entry.metric])
        number = tracked_weights.announce(entry.step, entry.meets_targets)
        tracked_weights.offer(number, sparsity, metric, tracker.rank(sparsity, metric, entry.meets_targets))
        for drained, values in tracked_weights.drain() if entry.step % drain_every == 0 or entry is entries[-1] else ():
            tracker.push(drained)
            held[drained.step] = values and values[0][0].item()
    assert tracker.ranked() == tracked(entries, keep=keep, **settings).ranked()
    assert all(held[entry.step] == entry.step for entry in tracker.ranked())
