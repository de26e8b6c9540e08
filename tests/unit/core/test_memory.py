import pytest
from support import make_setup, play, puppet_player

from mage_pipeline.core.memory import Memory


def three_episodes(**trial):
    """A memory with a note on the first and the third."""
    memory = Memory(make_setup(trial=trial).spec)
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


def test_each_note_is_kept_with_the_episode_that_it_is_about():
    def say(prompt):
        return " rock" if prompt.endswith("I play") else f" {prompt.count('Note:')}."

    setup = make_setup(population={"train": [{"name": "scissors_100"}]})
    played, recap = play(setup, puppet_player(setup, say)), "I played rock, they played scissors. I won."
    pasts = [(0, recap, "Note: they like to play 1."), (1, recap, "Note: they like to play 2."), (2, recap, "")]
    assert [trial.agent.memory.episodes for trial in played.trials] == [pasts] * 12
