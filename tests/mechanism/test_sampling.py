import numpy as np
from scipy import stats

from tf_idp.mechanism import sampling


def test_every_record_is_drawn_at_its_rate_and_at_most_once():
    rates, draws = np.array([0.3, 0.45, 0.0, 1.0, 0.05, 0.4]), 4000
    group_of = np.random.default_rng(0).integers(0, 5, 60)  # The last group is empty.
    members, rng = sampling.Members.of(group_of, 6), np.random.default_rng(1)
    joined = np.zeros((draws, 60))
    for row in joined:
        records, groups = sampling.draw(members, rates, rng)
        assert (np.diff(records) > 0).all()
        assert (groups == group_of[records]).all()
        row[records] = 1
    low, high = stats.binom.interval(1 - 1e-9, draws, rates[group_of])
    assert ((low <= joined.sum(0)) & (joined.sum(0) <= high)).all()
    varying = joined[:, joined.std(0) > 0]
    assert np.abs(np.corrcoef(varying.T) - np.eye(varying.shape[1])).max() < 0.12


def test_padding_holds_every_record_within_the_physical_size():
    for drawn in 0, 1, 40, 41, 500:
        for most in 1, 7, 64, 10_000:
            pieces, size = sampling.physical_shape(sampling.capacity_for(drawn, 40), most)
            slots, present = sampling.seat(drawn, pieces * size, np.random.default_rng(0))
            assert size <= most
            assert sorted(slots[present]) == list(range(drawn))
