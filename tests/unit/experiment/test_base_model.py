"""The `scratch` model: its vocabulary, its settings, and a checkpoint that stands alone."""

import re
import select
import socket
from pathlib import Path

import pytest
from support import PlainRun, command, make_experiment, play_series
from transformers import AutoModelForCausalLM, AutoTokenizer

from mage_pipeline import Agent
from mage_pipeline.errors import InputError, MageError
from mage_pipeline.experiment.base_model import base_model
from mage_pipeline.models import loading, source
from mage_pipeline.models.loading import load_policy, load_tokenizer

pytestmark = pytest.mark.usefixtures("in_tmp_path")

GAME = """
from mage_pipeline.config import OpponentConfig, Section
from mage_pipeline.envs import Environment, Opponent

class Says(Opponent):
    word: str
    def act(self, game, rng, earlier):
        return self.word

class Talk(Environment):
    class Options(Section):
        rounds: int = 3
        listed: bool = True
        fails_one_in: int = 0

    title = rules = "Talk."
    action_opener, note_opener, agent_seats = "I", "Note: they", [0]
    opponents = {"known": Says(word="mumble"), "unknown": Says(word="whisper")}
    train_pool, heldout_pool = [OpponentConfig(name="known")], [OpponentConfig(name="unknown")]

    def reset(self, seed):
        self.said = []
        assert not self.options.fails_one_in or seed // 2 % self.options.fails_one_in
    def to_move(self): return len(self.said) % 2 if len(self.said) < 2 * self.options.rounds else None
    def legal_actions(self): return ["cooperate", "a1-b2"] if self.options.listed and self.to_move() == 0 else []
    def observe(self, seat): return f"So far: {' '.join(self.said[::2])}."
    def step(self, action): self.said.append(action)
    def score(self, seat): return 0
    def recap(self, seat): return f"They said {self.said[-1]}."
    def fact(self, seat): return "repeat themselves."
"""


def scratch(model=(), **sections):
    return make_experiment(model={"name": "scratch", **dict(model)}, **sections)


def talk(population=(), **options):
    Path("talk.py").write_text(GAME)
    return scratch(env={"name": "talk.py:Talk", "options": options}, population=dict(population))


def spell(experiment, *texts):
    tokenizer = load_tokenizer(base_model(experiment))
    return [[tokenizer.decode([token]) for token in tokenizer.encode(text)] for text in texts]


def test_the_words_of_play_against_the_training_pool_are_one_token_each():
    prompt, note, known, unknown = spell(
        talk(), "Talk.\nSo far: a1-b2 cooperate.\nI", " repeat themselves.", " mumble", " whisper"
    )
    assert prompt == ["Talk", ".\nSo", " far", ":", " a1-b2", " cooperate", ".\nI"]
    assert (note, known) == ([" repeat", " themselves", "."], [" mumble"])
    assert len(unknown) > 1


def test_any_text_is_spelled_and_may_be_cut_before_a_space():
    tokenizer, text = load_tokenizer(base_model(scratch())), "I played rock,  they…\t✂ . \n\n 3.5?! won.\r\nI play "
    assert tokenizer.decode(tokenizer.encode(text)) == text
    assert sum(map(tokenizer.encode, re.split(r"(?<=\S)(?= )", text)), ()) == tokenizer.encode(text)
    assert not any(re.search(r"\S ", tokenizer.decode([token])) for token in range(len(tokenizer.backend)))


def test_the_same_settings_give_the_same_model_and_its_keys_size_it():
    experiment = scratch({"layers": 3, "width": 96, "vocabulary": 300})
    model = base_model(experiment)
    assert model == base_model(experiment)
    config = load_policy(model, experiment.settings.model).model.config
    assert (config.num_hidden_layers, config.hidden_size, config.vocab_size) == (3, 96, 300)


def test_seeds_draw_different_weights():
    heads = [load_policy(base_model(run := scratch(seed=seed)), run.settings.model).head[0] for seed in (0, 1)]
    assert not heads[0].equal(heads[1])


def test_a_long_game_is_played_once_and_to_its_end(monkeypatch):
    experiment, starts = talk(rounds=1000), []
    game = experiment.setup().game.environment
    monkeypatch.setattr(game, "reset", lambda self, seed, real=game.reset: starts.append(real(self, seed)))
    monkeypatch.setattr(game, "observe", lambda self, seat: "So far: cooperate. " * 2000)
    assert spell(experiment, " mumble") == [[" mumble"]]
    assert len(starts) == 1


def test_a_chat_opponent_is_not_asked_and_a_game_needs_no_list_of_actions():
    with socket.create_server(("127.0.0.1", 0)) as server:
        options = {"url": f"http://127.0.0.1:{server.getsockname()[1]}", "model": "m", "timeout": 1, "patience": 0}
        experiment = talk({"train": [{"name": "chat", "kind": "chat", "options": options}]}, listed=False)
        assert spell(experiment, " far ran out") == [[" far", " ran", " out"]]
        assert not select.select([server], [], [], 0)[0]


def test_failures_are_judged_as_in_training():
    assert spell(talk(fails_one_in=30), " mumble") == [[" mumble"]]
    with pytest.raises(MageError, match="25 of 96 trials failed"):
        base_model(talk(fails_one_in=1))


@pytest.mark.parametrize("method", ["auto", "lora"])
def test_a_checkpoint_needs_neither_the_game_nor_the_trainer(monkeypatch, method):
    experiment = scratch(train={"method": method}, trial={"memory": "history"})
    checkpoint = PlainRun(experiment).train().checkpoint
    assert checkpoint.is_full == (method == "auto")
    throws, text = play_series(Agent(checkpoint.folder), "rock", 8), "I played rock. I won.\nI play"
    tokens = load_tokenizer(checkpoint.read_state().model).encode(text)

    monkeypatch.delattr(source, "trainers")
    monkeypatch.setattr(source, "_PIECES", ".")
    load_tokenizer.cache_clear()
    loading._shared_policy.cache_clear()
    assert play_series(Agent(checkpoint.folder), "rock", 8) == throws
    command("export", checkpoint.folder, "whole", "--merge")
    assert tuple(AutoTokenizer.from_pretrained("whole").encode(text)) == tokens
    assert AutoModelForCausalLM.from_pretrained("whole").config.model_type == "llama"

    resumed = {"method": method, "resume_from": str(checkpoint)}
    assert scratch(train=resumed).settings.model.width == 64
    with pytest.raises(InputError, match=r"model\.width is 128 here, and was 64"):
        scratch({"width": 128}, train=resumed)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"model": {"layers": 2}}, "model.layers: only model.name 'scratch'"),
        ({"model": {"name": "scratch"}, "train": {"init_adapter": "a"}}, "train.init_adapter: each run builds its own"),
        ({"model": {"name": "scratch"}, "rollout": {"engine": "vllm"}}, "vLLM cannot load the built-in scratch"),
    ],
)
def test_settings_that_do_not_suit_the_model_are_refused(sections, message):
    with pytest.raises(InputError, match=message):
        make_experiment(**sections)
