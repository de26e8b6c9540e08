"""The flows, in this process, against a real Prefect server and a real MLflow store."""

import json
import shutil
from math import nan
from pathlib import Path

import pytest
import torch
from mlflow import MlflowClient
from prefect import runtime, tags
from pytest import approx
from support import GAMES, ROOT, SMALL, TINY_PRESET, command, make_policy, merged, needs_extra, shake, write_params
from transformers import AutoModelForCausalLM

from flows.evaluate import evaluate
from flows.train import train
from mage_pipeline.errors import InputError, MageError
from mage_pipeline.rollout.experiment import load_experiment
from mage_pipeline.storage.files import digest_path, read_json
from mage_pipeline.league.entrants import checkpoints
from mage_pipeline.training.update import update
from mage_pipeline.config.params import read_params
from mage_pipeline.rollout import episode
from mage_pipeline.storage.tables import ADVANTAGES
from mage_pipeline.runtime.connection import prefect_api
from mage_pipeline.storage.files import claim

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("connected")]
BASE = merged(
    SMALL,
    trial={"episodes": 2},
    credit={"baseline": "opponent_running"},
    warmup={"steps": 2},
    train={"iterations": 4, "minibatch_steps": 20, "keep_checkpoints": 2},
    evaluate={"trials": 4},
)


@pytest.fixture
def episodes_played(monkeypatch):
    calls, real = [], episode.play_episode
    monkeypatch.setattr(episode, "play_episode", lambda *arguments: calls.append(1) or real(*arguments))
    return calls


def run_training(out="outputs", base=BASE, **sections):
    write_params(base, **sections)
    train("params.yaml", out)
    return digest_path(Path(out, "train/checkpoint"))


def interrupt_third_update(monkeypatch):
    calls, real = [], checkpoints.update

    def failing(*arguments, **options):
        calls.append(1)
        metrics = real(*arguments, **options)  # The weights in memory have moved, and no checkpoint has them.
        if len(calls) == 3:
            raise RuntimeError("interrupted")
        return metrics

    monkeypatch.setattr(checkpoints, "update", failing)
    with pytest.raises(RuntimeError, match="interrupted"):
        run_training()


def truncate(file):
    file.write_bytes(file.read_bytes()[:40])


def mlflow_run(tag="mage.key", count=1):
    """The newest of the trainings, or of the runs with another tag."""
    client = MlflowClient(f"sqlite:///{Path('outputs/mlflow.db').absolute()}")
    runs = client.search_runs([client.get_experiment_by_name("mage").experiment_id], f"tags.`{tag}` LIKE '%'")
    assert len(runs) == count
    return client, runs[0]


def test_a_tiny_model_learns_to_adapt_and_owes_it_to_its_memory(tiny_run):
    first, *_, last = read_json(tiny_run / "evaluation/curve.json")
    for split in ("train", "heldout"):
        assert first[f"{split}_trained"] == approx(0, abs=0.1)
        assert last[f"{split}_base"] == approx(0, abs=0.2)
        assert [last[f"{split}_random"], last[f"{split}_no_memory"]] == approx([0, 0], abs=0.1)
    assert last["train_trained"] > 0.5
    assert last["train_swapped"] < -0.2
    *_, favourites = (
        row for row in read_json(tiny_run / "evaluation/summary.json")["subgroups"] if row["opponent"] == "others"
    )
    assert favourites["reward"] > 0.5 > last["heldout_trained"]


def test_trained_without_a_memory_it_gains_nothing():
    run_training(
        base=read_params(TINY_PRESET).model_dump(mode="json"), trial={"memory": "none"}, evaluate={"trials": 256}
    )
    evaluate()
    for row in read_json(Path("outputs/evaluation/curve.json")):
        assert [row["train_trained"], row["heldout_trained"]] == approx([0, 0], abs=0.1)
    assert list(read_json(Path("outputs/evaluation/controls.json"))) == ["random", "base"]


@pytest.mark.parametrize(
    "sections",
    [
        {"env": {"name": "kuhn_poker"}, "trial": {"redeal": False, "stop_on_success": True, "memory": "both"}},
        {"env": {"name": "tic_tac_toe"}, "model": {"name": "tiny-qwen3"}},
        {"model": {"name": "tiny-qwen3"}, "rollout": {"style": "reasoning"}, "credit": {"length_penalty": 2}},
        {"rollout": {"max_prompt_tokens": 2}, "warmup": {"steps": 0}},
    ],
    ids=["kuhn-paper", "tic-tac-toe", "reasoning", "no-room"],
)
def test_each_game_and_style_trains_and_the_command_evaluates_like_the_flow(sections):
    run_training(train={"iterations": 2}, **sections)
    evaluate()
    printed = json.loads(command("eval", "--agent", "outputs/train/checkpoint", "--controls", "--json"))
    controls = read_json(Path("outputs/evaluation/controls.json"))
    assert printed.pop("controls") == {name: controls[name] for name in ("random", "base", "no_memory", "swapped")}
    assert printed == read_json(Path("outputs/evaluation/summary.json"))
    metrics = read_json(Path("outputs/train/rollouts/000002/metrics.json"))
    steps = ADVANTAGES.read(Path("outputs/train/rollouts/000002/advantages.parquet"))
    assert metrics["tokens/trained"] == sum(len(step.reply_ids) for step in steps)
    assert metrics.get("sampler_mismatch", 0) < 1e-3


@pytest.mark.parametrize("game", GAMES, ids=lambda game: game.rpartition(":")[2])
def test_every_environment_trains_and_is_evaluated(game):
    needs_extra(game)
    run_training(
        env={"name": game, "max_turns": 3},
        train={"iterations": 2},
        # These cannot end within three turns, and an unfinished game gives no note to learn from.
        warmup={"steps": int(game not in ("connect_four", "TicTacToe-v0")), "trials": 2},
        evaluate={"trials": 2},
    )
    evaluate()
    metrics = read_json(Path("outputs/train/rollouts/000002/metrics.json"))
    assert metrics["tokens/trained"] == metrics["tokens/sampled"] > 0
    assert metrics["failed_share"] == metrics["overflow_share"] == 0
    pools = load_experiment("params.yaml").settings.population
    results = read_json(Path("outputs/evaluation/summary.json"))["results"]
    assert {row["opponent"] for row in results} == {"all", *(each.name for each in pools.train + pools.heldout)}
    assert "Does it adapt?" in Path(command("report").strip()).read_text()


def test_an_interrupted_iteration_resumes_from_its_cached_tasks(monkeypatch, episodes_played):
    interrupt_third_update(monkeypatch)
    assert mlflow_run()[1].info.status == "FAILED"
    assert not Path("outputs/train").exists()
    episodes_played.clear()
    resumed = run_training()
    assert len(episodes_played) == 2
    assert resumed == run_training("unbroken")
    assert read_json(Path("outputs/train/checkpoint/state.json"))["running"]["step"]

    client, run = mlflow_run()
    assert run.info.status == "FINISHED"
    assert sorted(metric.step for metric in client.get_metric_history(run.info.run_id, "loss")) == [1, 2, 3, 4]
    kept = [folder.name for folder in sorted(Path("outputs/.work").glob("train/*/checkpoints/*"))]
    assert kept == ["000000", "000003", "000004"]


@pytest.mark.parametrize("damage", [truncate, Path.unlink])
@pytest.mark.parametrize(
    "pattern",
    [
        "tasks/play_episode-*/steps.parquet",
        "tasks/records/*",
        "checkpoints/000002/optimizer.safetensors",
        "checkpoints/*/*",
        "rollouts/000002/advantages.parquet",
    ],
)
def test_damaged_work_is_redone(monkeypatch, pattern, damage):
    interrupt_third_update(monkeypatch)
    files = list(Path("outputs/.work").glob(f"train/*/{pattern}"))
    assert files
    for file in files:
        damage(file)
    assert run_training() == run_training("unbroken")
    assert ADVANTAGES.read(Path("outputs/train/rollouts/000002/advantages.parquet"))


def test_old_rollouts_that_are_damaged_cost_no_training(capsys, episodes_played):
    run_training(train={"iterations": 3})
    for file in Path("outputs").glob(".work/train/*/rollouts/00000[12]/metrics.json"):
        truncate(file)
    truncate(Path("outputs/train/rollouts/000001/advantages.parquet"))
    episodes_played.clear()
    resumed = run_training()
    assert len(episodes_played) == 2
    assert resumed == run_training("unbroken")
    assert "the rollouts of iterations 1 are damaged" in capsys.readouterr().err
    assert [row["iteration"] for row in read_json(Path("outputs/train/curve.json"))] == [2, 3, 4]
    command("report")


def test_a_loss_that_is_not_a_number_stops_the_run_before_it_reaches_a_checkpoint(monkeypatch):
    kept, real = run_training(train={"iterations": 1}), update.token_losses
    with monkeypatch.context() as patched:
        patched.setattr(update, "token_losses", lambda *given: (made := real(*given)) | {"loss": made["loss"] * nan})
        with pytest.raises(MageError, match="the gradient is not finite"):
            run_training()
    assert digest_path(Path("outputs/train/checkpoint")) == kept
    assert run_training() == run_training("unbroken")
    with pytest.raises(MageError, match=r"not finite.* Lower train\.learning_rate"):
        run_training(train={"learning_rate": 1e30})


def test_a_damaged_mlflow_store_is_named_and_a_repeated_evaluation_is_logged_once():
    write_params(BASE)
    Path("outputs").mkdir()
    Path("outputs/mlflow.db").write_text("What is left of an earlier database.")
    with pytest.raises(MageError, match=r"mlflow\.db is damaged\. Delete it"):
        train()
    Path("outputs/mlflow.db").unlink()
    train()
    evaluate()
    evaluate()
    client, run = mlflow_run("mage.evaluation")
    assert len(client.get_metric_history(run.info.run_id, "evaluation/trained/heldout/all/episode_1")) == 1


def test_more_or_fewer_iterations_give_the_result_of_a_fresh_run(episodes_played):
    shorter = run_training(train={"iterations": 1})
    shutil.rmtree("outputs/.work")
    episodes_played.clear()
    assert run_training() == run_training("unbroken")
    assert len(episodes_played) == 2 * (3 + 4)
    assert run_training(train={"iterations": 1}) == shorter
    assert [folder.name for folder in Path("outputs/train/rollouts").iterdir()] == ["000001"]


def test_a_published_checkpoint_from_another_run_is_never_continued():
    run_training(train={"iterations": 1})
    run_training("other", seed=1, train={"iterations": 2})
    shutil.copytree("other/train/checkpoint", "outputs/train/checkpoint", dirs_exist_ok=True)
    shutil.copytree("other/train/rollouts", "outputs/train/rollouts", dirs_exist_ok=True)
    assert run_training(train={"iterations": 2}) == run_training("unbroken", train={"iterations": 2})


def test_no_change_of_input_reuses_stale_work():
    Path("play.j2").write_text("I play")
    Path("mine.py").write_text("def credit(steps, settings): return steps")
    base = merged(BASE, train={"iterations": 1}, prompts={"play": "play.j2"}, credit={"function": "mine.py:credit"})

    def weights(**sections):
        run_training(base=base, **sections)
        return digest_path(Path("outputs/train/checkpoint/adapter_model.safetensors"))

    seen = [weights(), weights(train={"learning_rate": 1e-2}), weights(seed=1)]
    seen += [weights(population={"train": [{"name": "biased", "options": {"p": p}}]}) for p in (0.9, 0.1)]
    assert weights(evaluate={"trials": 9}) == seen[0]
    Path("play.j2").write_text("Now I play")
    seen.append(weights())
    Path("mine.py").write_text("def credit(steps, settings): return steps.assign(advantage=-steps.advantage)")
    seen.append(weights())
    assert len(set(seen)) == 7


def test_the_base_model_is_evaluated_once_for_all_training_runs(episodes_played):
    for iterations, agents in [(1, 6), (2, 3)]:
        run_training(train={"iterations": iterations})
        episodes_played.clear()
        evaluate()
        assert len(episodes_played) == 2 * agents
    assert list(read_json(Path("outputs/evaluation/controls.json"))) == [
        "random",
        "base",
        "warmup",
        "no_memory",
        "swapped",
    ]


def test_tasks_inherit_a_users_tags_but_not_the_one_that_marks_the_flow_run(monkeypatch):
    seen, real = set(), episode.play_episode

    def play(*arguments):
        seen.add((len(runtime.flow_run.tags), *runtime.task_run.tags))
        return real(*arguments)

    monkeypatch.setattr(episode, "play_episode", play)
    with tags("gpu"), prefect_api(Path("outputs"), ".prefect", meanwhile=lambda: None):
        run_training(train={"iterations": 1})
    assert seen == {(2, "gpu")}


def test_mlflow_gets_params_metrics_and_artifacts():
    run_training(train={"iterations": 1})
    evaluate()
    client, run = mlflow_run()
    assert run.data.params["train.learning_rate"] == "0.0003"
    assert set(run.data.metrics) >= {
        *("reward/all/episode_1", "reward/rock_85/episode_0", "entropy", "kl", "sampler_mismatch", "invalid_share"),
        *("cut_off_share", "zero_advantage_share", "tokens/sampled", "seconds/play_episode", "seconds/update_policy"),
        *("seconds/synthesize_reflections", "forfeit_share"),
    }
    _, evaluation = mlflow_run("mage.evaluation")
    assert evaluation.data.tags["mlflow.parentRunId"] == run.info.run_id
    assert "evaluation/trained/heldout/all/episode_1" in evaluation.data.metrics
    for each, folder, name in (
        (run, "adapter", "adapter_model.safetensors"),
        (evaluation, "evaluation", "summary.json"),
    ):
        assert f"{folder}/{name}" in {file.path for file in client.list_artifacts(each.info.run_id, folder)}


def test_evaluating_too_early_or_sharing_a_folder_gets_a_message():
    Path("params.yaml").write_text("")
    with pytest.raises(InputError, match="Train first"):
        evaluate()
    with claim(Path("outputs")), pytest.raises(MageError, match="another run is using"):
        run_training()


def test_a_fully_tuned_model_resumes_and_opens_in_plain_transformers(episodes_played):
    full = {"method": "full", "kl": 0.1, "learning_rate": 1e-3}
    run_training(train=full | {"iterations": 1})
    assert run_training(train=full | {"iterations": 2}) == run_training("unbroken", train=full | {"iterations": 2})
    assert len(episodes_played) == 2 * (2 + 2)
    assert read_json(Path("outputs/train/rollouts/000002/metrics.json"))["kl"] > 0
    tuned, base = (
        AutoModelForCausalLM.from_pretrained("outputs/train/checkpoint/model"),
        make_policy(adapter=False).model,
    )
    assert not any(map(torch.equal, tuned.parameters(), base.parameters()))
    evaluate()
    assert (
        read_json(Path("outputs/evaluation/summary.json"))["results"]
        != read_json(Path("outputs/evaluation/controls.json"))["base"]["results"]
    )


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_run_starts_from_an_existing_adapter(method):
    def start():
        run_training(warmup={"steps": 0}, train={"iterations": 0, "init_adapter": "mine", "method": method})
        policy = make_policy(adapter=False)
        policy.load(Path("outputs/train/checkpoint"))
        return policy.model(torch.arange(9)[None]).logits

    mine = make_policy()
    for seed in range(2):  # The second time, the folder has changed under the same name.
        shake(mine, seed)
        mine.save(Path("mine"))
        assert torch.allclose(start(), mine.model(torch.arange(9)[None]).logits, atol=1e-4)
    own = {
        "lora": {"train": {"init_adapter": "outputs/train/checkpoint"}},
        "full": {"model": {"name": "outputs/train/checkpoint/model"}},
    }
    with pytest.raises(InputError, match="would overwrite"):
        run_training(**own[method])


@pytest.mark.parametrize(
    ("where", "advice"),
    [("engines.transformers_engine", "rollout.cache_tokens"), ("learner.scoring", "train.pack_tokens")],
)
def test_running_out_of_memory_gives_advice_and_following_it_loses_nothing(monkeypatch, episodes_played, where, advice):
    run_training(train={"iterations": 1})
    with monkeypatch.context() as patched:
        patched.setattr(f"mage_pipeline.{where}.tree_states", lambda *_: torch.empty(1 << 58, dtype=torch.uint8))
        with pytest.raises(MageError, match=f"ran out of memory. Lower {advice}"):
            run_training(train={"iterations": 2})
    episodes_played.clear()
    run_training(
        train={"iterations": 2, "pack_tokens": 64, "gradient_checkpointing": True}, rollout={"cache_tokens": 64}
    )
    assert len(episodes_played) == (0 if "train" in advice else 2)
    assert mlflow_run(count=2)[1].data.tags["train.pack_tokens"] == "64"


@pytest.mark.parametrize("preset", sorted(file.name for file in ROOT.glob("presets/[gp]*-*.yaml")))
def test_each_large_preset_trains_when_shrunk_to_a_tiny_model(preset):
    needs_extra(preset)
    run_training(
        base=read_params(ROOT / "presets" / preset).model_dump(mode="json"),
        model={"name": "tiny-qwen3", "device": "cpu", "dtype": "bfloat16"},
        env={"max_turns": 2, "options": {}},
        rollout={"groups": 2, "group_size": 2, "max_reply_tokens": 6},
        ray={"address": None},
        train={"iterations": 2, "processes": 1},
        evaluate={"trials": 2},
    )
    evaluate()
    metrics = read_json(Path("outputs/train/rollouts/000002/metrics.json"))
    assert metrics["tokens/trained"] == metrics["tokens/sampled"] > 0
    assert metrics["sampler_gap"] < 0.05
    assert metrics["grad_norm"] > 0
