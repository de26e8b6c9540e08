import json
import re
from pathlib import Path

import pytest
from support import ROOT, case
from typer.testing import CliRunner

from docs.params import PAGE, with_tables
from mage_pipeline.cli import app
from mage_pipeline.config import Section, Settings

pytestmark = pytest.mark.usefixtures("in_tmp_path")

PRESETS = sorted(ROOT.glob("presets/*.yaml"))


def run(params, *arguments):
    Path("params.yaml").write_bytes(params if isinstance(params, bytes) else params.encode())
    return CliRunner().invoke(app, list(arguments))


def resolved(params):
    result = run(params, "check", "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.mark.parametrize("file", ["params.yaml", *(case(f"presets/{file.name}") for file in PRESETS)])
def test_resolved_settings_are_a_params_file_that_resolves_to_itself(file):
    settings = resolved((ROOT / file).read_text())
    assert resolved(json.dumps(settings)) == settings


def test_the_printed_yaml_holds_the_same_settings_as_the_json():
    params = (ROOT / "params.yaml").read_text()
    assert resolved(run(params, "check").stdout) == resolved(params)


def test_the_default_with_another_game_says_what_to_delete():
    result = run((ROOT / "params.yaml").read_text().replace("name: rps", "name: kuhn_poker"), "check")
    assert "none of these opponents. Delete `population`" in result.stderr


def test_the_game_supplies_pools_and_limits():
    settings = resolved("env: {name: kuhn_poker}")
    pool = [(entry["kind"], entry["weight"]) for entry in settings["population"]["train"]]
    assert pool == [("conservative", 0.3), ("aggressive", 0.3), ("intermediate", 0.4)]
    assert (settings["env"]["max_turns"], settings["env"]["reward_scale"]) == (6, 5)


def test_the_games_held_out_pool_gives_way_to_a_users_training_pool():
    settings = resolved("{env: {name: kuhn_poker}, population: {train: [{name: cfr}]}}")
    assert [entry["name"] for entry in settings["population"]["heldout"]] == ["maniac", "caller", "folder"]


@pytest.mark.parametrize(
    ("messy", "clean"),
    [
        (b"\xef\xbb\xbftrial:\r\n  memory: History\r\n  redeal: no\r\n", "trial: {memory: history, redeal: false}"),
        ('train: {learning_rate: 1e-6, epochs: "2"}', "train: {learning_rate: 0.000001, epochs: 2}"),
        ("credit:\npopulation:\n  guests:\nenv:\n  options:", ""),
        (
            "{Env: {NAME: Kuhn_Poker}, model: {name: Tiny-Llama}}",
            "{env: {name: kuhn_poker}, model: {name: tiny-llama}}",
        ),
        ("env: {name: Leduc_Poker}", "env: {name: leduc_poker}"),
        (
            "population: {train: [{name: Rock_85}, {name: Mine, kind: BIASED, options: {P: '0.5'}}]}",
            "population: {train: [{name: rock_85}, {name: Mine, kind: biased, options: {p: 0.5}}]}",
        ),
        ("league: {anchor: Random, players: [Rock_85]}", "league: {players: [rock_85]}"),
        (
            "x-few: &few {trials: 9}\nevaluate: {<<: *few, seed: 1}\nleague: *few",
            "{evaluate: {trials: 9, seed: 1}, league: {trials: 9}}",
        ),
    ],
)
def test_a_file_as_people_save_it(messy, clean):
    assert resolved(messy) == resolved(clean)


def doubling(link):
    return "x-0: &a0 [1]\n" + "".join(f"x-{n}: &a{n} {link.replace('last', f'a{n - 1}')}\n" for n in range(1, 30))


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ("rollout: {engine: server}", "vllm.urls: rollout.engine 'server' needs at least one."),
        ("{vllm: {urls: ['http://127.0.0.1:1']}, train: {method: full}}", "a vLLM server takes adapters only"),
        ("{rollout: {engine: vllm}, model: {name: tiny-llama}}", "vLLM cannot load the built-in tiny-llama"),
        ("vllm: {urls: [localhost]}", "vllm.urls[0]: should look like"),
        ("vllm: {options: {logprobs_mode: raw_logprobs}}", "vllm.options: logprobs_mode cannot be changed"),
        ("train: {init_adapter: nowhere}", "train.init_adapter: nowhere is not a peft adapter"),
        ("population: {guests: [{name: rock_85}]}", "'rock_85' is already the name of an opponent"),
        ("population: {train: [{name: chat}]}", "population.train[0].options.url: this key is required"),
        ("league: {cron: nightly}", "league.cron: should be a cron line"),
        ("league: {timezone: Mars/Olympus}", "league.timezone: 'Mars/Olympus' is not a time zone"),
        ("league: {players: [rock_58]}", "league.players: no player is called 'rock_58'. Did you mean 'rock_85'?"),
        ("league: {anchor: nobody}", "league.anchor: no player"),
        ("env: {name: leduk_poker}", "Did you mean 'leduc_poker'?"),
        ("env: {name: 'leduc_poker(players=3)'}", "has 3 players, not 2"),
        ("env: {name: negotiation}", "a seed could not replay it"),
        ("{env: {name: leduc_poker}, population: {train: [{name: mcts}]}}", "no opponent of kind 'mcts'"),
        ("{env: {name: sokoban}, population: {train: [{name: random}]}}", "'random' is a player"),
        ("env: {name: sokoban, options: {shortest: 30}}", "shortest should not exceed longest"),
        ("trian: {}", "trian: unknown key. Did you mean 'train'?"),
        ("train: {learning_rat: 1}", "train.learning_rat: unknown key. Did you mean 'learning_rate'?"),
        ("trial: {memory: reflexion}", "trial.memory: 'reflexion' is not an option. Did you mean 'reflection'?"),
        ("env: {name: kuhn}", "env.name: no environment is called 'kuhn'. Did you mean 'kuhn_poker'?"),
        (
            "env: {name: kuhn_poker, options: {reveal: true}}",
            "env.options.reveal: unknown key. Did you mean 'reveal_cards'",
        ),
        ("env: {name: 'gone.py:Game'}", "env.name: cannot read gone.py"),
        ("env: {name: 'json:loads'}", "not a subclass"),
        ("model: {name: tiny-lama}", "Did you mean 'tiny-llama'?"),
        ("model: {name: ./gone}", "model.name: there is no folder"),
        (
            "population: {train: [{name: cyclr}]}",
            "population.train[0].name: this game has no opponent of kind 'cyclr'. Did",
        ),
        (
            "population: {train: [{name: biased, options: {p: 2}}]}",
            "population.train[0].options.p: should be less than",
        ),
        ("population: {train: [{name: biased, options: {favorite: rock}}]}", "Did you mean 'favourite'?"),
        ("population: {train: [{name: random, weight: 0}]}", "population.train: needs an opponent with a weight"),
        ("population: {train: [{name: random, weight: -1}]}", "population.train[0].weight"),
        ("population: {train: [{name: random}, {name: random}]}", "'random' is taken"),
        ("population: {train: [{weight: 1}]}", "population.train[0].name: this key is required"),
        ("population: {heldout: [{name: x, kind: biased}]}", "'x' is also in the training pool, as 'rock_85'"),
        ("rollout: {group_size: 1}", "rollout.group_size: should be greater than or equal to 2, not 1"),
        ("rollout: {top_p: 0.9}", "rollout.top_p: unknown key"),
        ("train: {learning_rate: .nan}", "train.learning_rate"),
        ("train: {iterations: true}", "train.iterations"),
        ("trial: {seats: [2]}", "trial.seats"),
        ("credit: {function: mine}", "credit.function: 'mine' should look like"),
        ("credit: {function: 'json:lods'}", "Did you mean 'loads'?"),
        ("prompts: {play: gone.j2}", "prompts.play: cannot read gone.j2"),
        ("train: 3", "train: should hold keys and values"),
        ("- 1", "the file: should hold keys and values"),
        ("seed: 1\nseed: 2", "line 2: found duplicate key"),
        ("train:\n\tepochs: 2", "line 2: found a tab"),
        ("seed: 1\nSeed: 2", "seed: this key is given twice"),
        ("env: {max_turns: true}", "env.max_turns: should be a number"),
        ("seed: 2026-13-45", "is not YAML"),
        ("population: {heldout: [{name: counter, weight: 0}]}", "population.heldout: 'counter' needs a weight above 0"),
        ("lora: {rank: 1000000000}", "lora.rank: should be less than or equal to 1024"),
        ("train: {processes: 100000}", "train.processes: should be less than or equal to 64"),
        ("train: {epochs: 1000000000}", "train.epochs: should be less than"),
        ("env: {timeout: 1e300}", "env.timeout: should be less than"),
        ("{env: {name: tic_tac_toe}, population: {train: [{name: mcts, options: {simulations: 1e12}}]}}", "less than"),
        ("train: {resume_from: nowhere}", "train.resume_from: nowhere is not a checkpoint"),
        ("env: {name: hearts}", "OpenSpiel's hearts is for 4, and only its games for 2"),
        ("env: {name: 'openspiel:2048'}", "OpenSpiel's 2048 is for 1"),
        ("env: {name: misere}", "misere needs parameters, in brackets: game"),
        ("env: {name: FrozenLake-v1}", "write gymnasium:FrozenLake-v1"),
        ("{trial: {memory: none}, rollout: {note_form: true}}", "rollout.note_form: with trial.memory 'none'"),
        ("vllm: {options: {hf_token: abc}}", "vllm.options: hf_token would be stored and logged"),
        ("rollout: {groups: 1000000}", "rollout.groups x rollout.group_size x trial.episodes: 12,000,000 episodes"),
        ("evaluate: {trials: 1000000}", "evaluate.trials x"),
        ("env: &loop {options: *loop}", "line 1: nested more than 20 deep"),
        pytest.param("seed: " + "[" * 100_000, "line 1: nested more than 20 deep", id="deep"),
        pytest.param(doubling("[*last]"), "line 20: nested more than 20 deep", id="deep by aliases"),
        pytest.param(doubling("[*last, *last, *last]"), "more than 50,000 values", id="wide by aliases"),
        pytest.param("#" * 300_000, "larger than the limit of 256 KiB", id="large"),
    ],
)
def test_bad_params_get_one_clear_line(params, message):
    result = run(params, "check")
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert result.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ observaton }}", "Did you mean 'observation'?"),
        ("a\n{% if %}", "line 2"),
        ("{{ memory[0].nope }}", "nope"),
        ("", "empty"),
    ],
)
def test_a_bad_template_is_caught_before_a_run(template, message):
    Path("play.j2").write_text(template)
    result = run("prompts: {play: play.j2}", "check")
    assert result.exit_code == 2
    assert message in result.stderr


def test_the_params_page_has_every_key_as_the_models_define_it():
    page = PAGE.read_text()
    assert page == with_tables(page), "Run `make docs`."
    for name, value in Settings():
        keys = [f"{name}.{key}" for key, _ in value] if isinstance(value, Section) else [name]
        assert [key for key in keys if f"| `{key}` |" not in page] == []
    assert re.findall(r"(?m)^\| (`\S+`) .*\|  \|$", page) == [], "These keys need a docstring."
