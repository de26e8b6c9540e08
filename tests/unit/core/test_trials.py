import tracemalloc
from collections import Counter, defaultdict
from pathlib import Path

import psutil
import pytest
from support import BACKEND, alone, make_policy, make_setup, play, policy_player, puppet_player

from mage_pipeline.core.players import ScriptedPlayer
from mage_pipeline.envs.base import Uniform
from mage_pipeline.experiment.trials import training_matchups
from mage_pipeline.prompts import PastEpisode, Situation
from mage_pipeline.training.metrics import rollout_metrics

SCISSORS = {"train": [{"name": "scissors_100"}]}
REASONING = {"style": "reasoning", "max_reply_tokens": 200}
RECAP, NOTE = "I played rock, they played scissors. I won.\n", "Note: they like to play cards.\n"


def throws_rock(prompt):
    return " rock" if prompt.endswith("I play") else " cards."


def first_trial(played):
    return [step for step in played.steps if step.trial == 0]


@pytest.mark.parametrize(
    ("memory", "remembered"), [("reflection", NOTE), ("history", RECAP), ("both", RECAP + NOTE), ("none", "")]
)
def test_each_memory_mode_carries_its_own_part_and_nothing_else(memory, remembered):
    setup = make_setup(trial={"memory": memory}, population=SCISSORS)
    steps = first_trial(play(setup, puppet_player(setup, throws_rock)))
    plays = [step.prompt for step in steps if step.phase == "play"]
    assert plays == [f"Rock, paper, scissors.\n{remembered * n}I play" for n in range(3)]
    notes = [(step.episode, step.prompt) for step in steps if step.phase == "reflect"]
    expected = [(n + 1, f"Rock, paper, scissors.\n{remembered * n}{RECAP}Note: they like to play") for n in range(2)]
    assert notes == (expected if NOTE in remembered else [])


def test_a_users_template_replaces_the_prompt(in_tmp_path):
    Path("play.j2").write_text("{{ title }} Game {{ episode }} of {{ actions | join('/') }}. I play\n")
    setup = make_setup(prompts={"play": "play.j2"})
    Path("play.j2").write_text("An edit that comes too late")
    steps = first_trial(play(setup, puppet_player(setup, throws_rock)))
    assert steps[-1].prompt == "Rock, paper, scissors. Game 2 of rock/paper/scissors. I play"


def kuhn(**trial):
    setup = make_setup(env={"name": "kuhn_poker"}, trial=trial, rollout={"groups": 12})
    return play(setup, policy_player(setup, make_policy()))


@pytest.mark.parametrize("redeal", [False, True])
def test_a_group_shares_its_cards_and_redeal_changes_them(redeal):
    cards = defaultdict(set)
    for episode in kuhn(redeal=redeal).episodes:
        cards[episode.group, episode.episode].add(episode.recap.partition(".")[0])
    assert all(len(seen) == 1 for seen in cards.values())
    assert any(cards[group, 0] != cards[group, 1] for group in range(12)) == redeal


def test_under_the_papers_protocol_a_trial_ends_at_its_first_success():
    played = kuhn(redeal=False, stop_on_success=True)
    outcomes = defaultdict(list)
    for episode in played.episodes:
        outcomes[episode.trial].append(episode.success)
    assert {len(successes) for successes in outcomes.values()} == {1, 2, 3}
    assert all(not any(successes[:-1]) and (successes[-1] or len(successes) == 3) for successes in outcomes.values())
    reflections = Counter(step.trial for step in played.steps if step.phase == "reflect")
    assert all(reflections[trial] == len(successes) - 1 for trial, successes in outcomes.items())


def test_kuhn_trains_on_five_times_the_chips_and_anchors_hold_no_memory():
    played = kuhn(memory="both")
    for episode in played.episodes:
        own = [s for s in played.steps if (s.trial, s.episode, s.phase) == (episode.trial, episode.episode, "play")]
        assert [step.reward for step in own] == [0] * (len(own) - 1) + [5 * episode.reward]
    assert len({step.anchor for step in played.steps if step.phase == "play"}) <= 12


def test_members_of_a_group_differ_and_a_rerun_in_any_order_repeats_them():
    setup = make_setup()
    agent, matchups = policy_player(setup, make_policy()), training_matchups(alone(setup), 1)

    def replies(order):
        steps = play(setup, agent, order).steps
        return {matchup.trial: tuple(s.reply_ids for s in steps if s.trial == matchup.trial) for matchup in order}

    together = replies(matchups)
    assert len(set(together.values())) == len(matchups)
    assert replies(matchups[:5][::-1]) == {trial: together[trial] for trial in range(5)}


def test_an_opponent_that_adapts_is_given_the_earlier_episodes():
    setup = make_setup(population={"train": [{"name": "counter"}]})
    episodes = play(setup, puppet_player(setup, throws_rock)).episodes
    assert {episode.reward for episode in episodes if episode.episode > 0} == {-1}


@pytest.mark.parametrize("thinking", [True, False])
def test_over_several_thinking_turns_each_stored_context_is_the_sampled_one(thinking):
    def say(prompt):
        if "<note>" in prompt:
            return "<think>secret</think><note>Take the <|im_start|>centre early.</note><|im_end|>"
        return f"<think>secret</think><action>{prompt.partition('You may choose: ')[2][:3]}</action><|im_end|>"

    rollout = REASONING | {"thinking": thinking, "max_note_chars": 15}
    setup = make_setup(env={"name": "tic_tac_toe"}, rollout=rollout, trial={"episodes": 2})
    agent = puppet_player(setup, say)
    steps = play(setup, agent).steps
    assert max(step.turn for step in steps) >= 2
    assert {step.status for step in steps} == {"ok"}
    assert [step.prompt_ids for step in sorted(steps, key=lambda s: s.prompt_ids)] == sorted(
        r.prompt for r in agent.engine.requests
    )
    for step in steps:
        assert BACKEND.decode(step.prompt_ids) == step.prompt
        assert step.prompt.endswith("assistant\n" if thinking else "<think></think>")
        assert "secret" not in step.prompt
        assert ("Your note: Take the centre\n" in step.prompt) == (step.phase == "play" and step.episode == 1)


def test_an_invalid_reply_spends_the_turn_and_stalling_forfeits():
    setup = make_setup(env={"name": "kuhn_poker"}, rollout=REASONING, trial={"episodes": 1})
    played = play(setup, puppet_player(setup, lambda _: "<action>raise</action>"))
    assert [(step.status, step.reward) for step in first_trial(played)] == [("illegal", 0)] * 5 + [("illegal", -5)]
    assert ["named no legal action" in step.prompt for step in first_trial(played)] == [False] + [True] * 5
    assert {(episode.reward, episode.success, episode.recap[-19:]) for episode in played.episodes} == {
        (-1, False, "I ran out of turns.")
    }


@pytest.mark.parametrize(
    ("reply", "context", "counted", "step_return"),
    [
        ("no tag", 4096, "invalid_share", -1.5),
        ("hm " * 300, 4096, "cut_off_share", -1.5),
        ("", 20, "overflow_share", -1),
    ],
)
def test_illegal_cut_off_and_overflow_are_counted_apart(reply, context, counted, step_return):
    setup = make_setup(rollout=REASONING, trial={"episodes": 1}, credit={"divide_by_std": False})
    played = play(setup, puppet_player(setup, lambda _: reply, context))
    metrics = rollout_metrics(alone(setup), played.trials)
    for name in ("invalid_share", "cut_off_share", "overflow_share"):
        assert metrics[name] == (name == counted)
    assert {step.step_return for step in played.steps} == {step_return}


@pytest.mark.parametrize(("limit", "context"), [(40, 4096), (4096, 41)])
def test_memory_that_outgrows_the_context_loses_its_oldest_episodes(limit, context):
    setup = make_setup(trial={"episodes": 6, "memory": "history"}, rollout={"max_prompt_tokens": limit})
    played = play(setup, puppet_player(setup, throws_rock, context))
    assert [step.trimmed for step in first_trial(played)] == [0, 0, 0, 1, 2, 3]
    assert max(len(step.prompt_ids) for step in played.steps) <= 40
    for trial in range(12):
        last = [step for step in played.steps if step.trial == trial][-1]
        assert (
            last.prompt.splitlines()[1:-1]
            == [episode.recap for episode in played.episodes if episode.trial == trial][3:5]
        )


def test_a_users_one_seat_game_with_free_text_actions(in_tmp_path):
    Path("echo.py").write_text(
        "from mage_pipeline.envs import Environment\n"
        "class Echo(Environment):\n"
        "    seats, title, rules = 1, 'Echo.', 'Say something twice.'\n"
        "    def reset(self, seed): self.said = []\n"
        "    def to_move(self): return 0 if len(self.said) < 2 else None\n"
        "    def observe(self, seat): return ' '.join(self.said)\n"
        "    def step(self, action): self.said.append(action)\n"
        "    def score(self, seat): return len(''.join(self.said))\n"
        "    def recap(self, seat): return 'Done.'\n"
    )
    setup = make_setup(env={"name": "echo.py:Echo"}, trial={"episodes": 1})
    steps = first_trial(play(setup, puppet_player(setup, lambda _: " rock\n")))
    assert [(step.answer, step.reward, step.choices) for step in steps] == [("rock", 4, ())] * 2


@pytest.mark.soak
def test_memory_and_processes_stay_flat_over_ten_thousand_episodes():
    setup = make_setup(env={"name": "kuhn_poker"}, rollout={"groups": 84})
    children, held = psutil.Process().children(), []
    tracemalloc.start()
    for _ in range(10):
        assert len(play(setup, ScriptedPlayer(Uniform())).episodes) > 1000
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[-1] - held[1] < 500_000
    assert psutil.Process().children() == children


def test_a_prompt_keeps_as_many_of_the_newest_episodes_as_fit():
    memory = tuple(PastEpisode(n, f"Game {n} was lost.", "") for n in range(90))
    for limit in (30, 200, 700, 4000):
        player = puppet_player(make_setup(rollout={"max_prompt_tokens": limit}), lambda _: " rock")
        prompt = player.style.prompt("play", Situation(90, memory, actions=("rock", "paper")))
        texts = (player.spec.templates["play"].render(Situation(90, memory[left_out:])) for left_out in range(91))
        assert prompt.text == next(text for text in texts if len(BACKEND.encode(text)) <= limit)
        assert (prompt.fits, prompt.text.count("was lost")) == (True, 90 - prompt.trimmed)


WALKOUT = """
from mage_pipeline.envs import Opponent
from mage_pipeline.envs.games.rps import RockPaperScissors

class Proud(Opponent):
    def act(self, game, rng, earlier):
        return "paper" if earlier and earlier[0][1].action == "paper" else "rock"

class Game(RockPaperScissors):
    opponents, heldout_pool, reward_scale = {"proud": Proud}, (), 2

    def to_move(self):
        return None if self.throws == ["paper"] else super().to_move()

    def score(self, seat):
        return -5.0 * (self.throws == ["paper"])

    recap = fact = lambda self, seat: "Over."
"""


@pytest.mark.parametrize(("reward", "expected"), [("cumulative", -20), ("differential", -10), ("final", -12.5)])
def test_the_reward_of_an_episode_without_a_move_reaches_the_move_that_caused_it(in_tmp_path, reward, expected):
    Path("game.py").write_text(WALKOUT)
    setup = make_setup(
        env={"name": "game.py:Game"},
        population={"train": [{"name": "proud"}]},
        trial={"seats": [1]},
        credit={"reward": reward, "early_weight": 0.25},
    )
    played = play(setup, puppet_player(setup, lambda _: " paper"))
    steps = [step for step in played.steps if step.trial == 0]
    assert [(step.episode, step.phase) for step in steps] == [(0, "play"), (1, "reflect"), (2, "reflect")]
    assert [step.step_return for step in steps[:2]] == [expected, expected]
