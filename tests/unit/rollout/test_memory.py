import pytest
from support import make_experiment, play, puppet_player

from mage_pipeline.rollout.memory import Memory, recall


def three_episodes(**trial):
    """A memory with a note on the first and the third."""
    memory = Memory(make_experiment(trial=trial).spec)
    for recap, note in (("won", "first"), ("lost", ""), ("drew", "third")):
        memory.add(recap)
        memory.note(note)
    return memory


@pytest.mark.parametrize(
    ("trial", "episode", "shown"),
    [
        ({"memory": "both"}, 0, []),
        ({"memory": "both"}, 2, [(0, "won", "first"), (1, "lost", "")]),
        ({"memory": "both", "max_memories": 1}, 2, [(1, "lost", "")]),
        ({"memory": "reflection"}, 3, [(0, "", "first"), (2, "", "third")]),
        ({"memory": "reflection", "max_memories": 1}, 2, [(0, "", "first")]),
    ],
)
def test_an_episode_is_shown_the_newest_earlier_ones_that_have_something_to_show(trial, episode, shown):
    assert list(three_episodes(**trial).shown(episode)) == shown


def test_the_writer_of_a_note_sees_the_newest_record_even_where_records_are_not_remembered():
    situation = three_episodes(memory="reflection").looking_back()
    assert (situation.episode, situation.recap, situation.memory) == (3, "drew", ((0, "", "first"),))


def test_stored_rows_give_each_note_back_to_the_episode_that_it_is_about():
    def say(prompt):
        return " rock" if prompt.endswith("I play") else f" {prompt.count('Note:')}."

    experiment = make_experiment(population={"train": [{"name": "scissors_100"}]})
    rollouts, recap = play(experiment, puppet_player(experiment, say)), "I played rock, they played scissors. I won."
    pasts = [(0, recap, "Note: they like to play 1."), (1, recap, "Note: they like to play 2."), (2, recap, "")]
    assert recall(rollouts.episodes, rollouts.steps) == dict.fromkeys(range(12), pasts)
