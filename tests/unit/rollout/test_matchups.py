from collections import Counter

import pytest
from support import make_experiment

from mage_pipeline.rollout.matchups import Shard, sample_matchups


def test_mixed_groups_hold_several_opponents_in_the_same_shares():
    matchups = sample_matchups(make_experiment(sampling={"mix_groups": True}, rollout={"group_size": 12}), 1)
    assert set(Counter(matchup.opponent for matchup in matchups).values()) == {12}
    for group in range(3):
        assert len({matchup.opponent for matchup in matchups if matchup.group == group}) > 1
        assert len({(matchup.seat, matchup.world_seed) for matchup in matchups if matchup.group == group}) == 1


@pytest.mark.parametrize("count", [1, 2, 5])
def test_shards_hold_whole_groups_in_order(count):
    matchups = sample_matchups(make_experiment(), 1)
    shards = [Shard(number, count).take(matchups) for number in range(count)]
    assert [matchup for shard in shards for matchup in shard] == matchups
    assert max(map(len, shards)) == 4 * -(-3 // count)
    assert all(len(shard) % 4 == 0 for shard in shards)
