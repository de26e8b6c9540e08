"""Chat models as opponents and as agents, behind a small endpoint that misbehaves on request."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from support import SMALL, evaluated, make_experiment, make_setup, merged, play, taught_in

from flows.train import train
from mage_pipeline.config.sections import ChatConfig
from mage_pipeline.core.players import ScriptedPlayer
from mage_pipeline.engines.chat import ChatModel
from mage_pipeline.engines.futures import wait
from mage_pipeline.envs.base import Uniform
from mage_pipeline.errors import InputError, MageError
from mage_pipeline.storage.files import digest_path, read_json

KEY = "sk-not-for-logs"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body | {"at": time.time(), "key": self.headers["Authorization"]})
        fault = self.server.fault(len(self.server.requests))
        if fault == "hang up":
            return
        self.server.headers = dict(self.headers)
        if refusal := self.server.refuse(body):
            self.send_response(refusal[0])
            self.end_headers()
            self.wfile.write(json.dumps({"error": refusal[1]}).encode())
            return
        answer = {"choices": [{"message": {"content": self.server.say(body)}, "finish_reason": self.server.ending}]}
        answer = (
            {"error": f"bad {self.headers['Authorization']}"} if fault else answer | {"usage": {"total_tokens": 10}}
        )
        self.send_response(fault or 200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


class Endpoint(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.requests, self.fault = [], lambda number: None
        self.refuse, self.ending = lambda body: None, "stop"
        self.say = lambda body: f"Hmm. <action>{('rock', 'paper', 'scissors')[body.get('seed', 0) % 3]}</action>"

    def options(self, **more):
        return {"url": f"http://127.0.0.1:{self.server_port}/v1", "model": "m", "api_key_env": "CHAT_KEY", **more}

    def pool(self, memory="none", **more):
        options = self.options(memory=memory, **more)
        return {"train": [{"name": "guest", "kind": "chat", "options": options}], "heldout": []}

    def ask(self, seeds=(0,), **more):
        model = ChatModel("guest", ChatConfig(**self.options(**more)), Path("store"))
        try:
            return [wait(reply) for reply in [model.ask("Hello", seed) for seed in seeds]]
        finally:
            model.reset()


@pytest.fixture
def endpoint(in_tmp_path, monkeypatch):
    monkeypatch.setenv("CHAT_KEY", KEY)
    with Endpoint() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def episodes_against(endpoint, **options):
    return play(make_setup(population=endpoint.pool(**options)), ScriptedPlayer(Uniform())).episodes


def test_an_opponent_gets_its_persona_and_a_group_shares_its_replies(endpoint):
    episodes = episodes_against(endpoint, persona="You love rock.", body={"max_tokens": None, "top_p": 0.5})
    assert (len(episodes), len(endpoint.requests)) == (3 * 4 * 3, 3 * 3)
    assert len({episode.recap.partition("they played")[2].split()[0] for episode in episodes}) == 3
    request = endpoint.requests[0]
    assert request["messages"][0] == {"role": "system", "content": "You love rock."}
    assert (request["key"], request["top_p"], "max_tokens" in request) == (f"Bearer {KEY}", 0.5, False)
    assert episodes_against(endpoint, persona="You love rock.", body={"max_tokens": None, "top_p": 0.5}) == episodes
    assert len(endpoint.requests) == 9


@pytest.mark.parametrize("memory", [None, "history"])
def test_an_opponent_remembers_the_earlier_games_from_its_own_side(endpoint, memory):
    def say(body):
        prompt = body["messages"][-1]["content"]
        return f"<action>{'scissors' if 'I played rock, they played paper' in prompt else 'rock'}</action>"

    endpoint.say = say
    setup = make_setup(population=endpoint.pool(memory), trial={"memory": "reflection" if memory else "history"})
    paper = ScriptedPlayer(setup.game.opponent("paper_100", ""))
    assert {(row.episode, row.reward) for row in play(setup, paper).episodes} == {(0, 1), (1, -1), (2, -1)}


def test_a_persona_is_drawn_for_each_group_and_stored(endpoint):
    endpoint.say = lambda body: f"<action>{body['messages'][0]['content']}</action>"
    setup = make_setup(population=endpoint.pool(persona={"one_of": ["rock", "paper"]}), rollout={"groups": 8})
    episodes = play(setup, ScriptedPlayer(Uniform())).episodes
    assert all(row.hidden == {"persona": row.actions[1 - row.seat]} for row in episodes)
    assert len({(row.group, row.hidden["persona"]) for row in episodes}) == 8
    assert {row.hidden["persona"] for row in episodes} == {"rock", "paper"}


def test_a_persona_that_training_can_draw_is_not_held_out(endpoint):
    def with_heldout(persona):
        heldout = [{"name": "new", "kind": "chat", "options": endpoint.options(memory="none", persona=persona)}]
        return make_setup(population=endpoint.pool(persona={"one_of": ["Bold.", "Shy."]}) | {"heldout": heldout})

    assert len(with_heldout("Sly.").pool("heldout")) == 1
    with pytest.raises(InputError, match="'new' is also in the training pool"):
        with_heldout("Shy.")


def test_an_evaluated_model_writes_notes_and_is_shown_them(endpoint):
    def say(body):
        prompt = body["messages"][-1]["content"]
        if "<note>" in prompt:
            return "<note>Cover it.</note>"
        return f"<action>{'paper' if 'Cover it.' in prompt else 'rock'}</action>"

    endpoint.say = say
    rock = {"name": "biased", "options": {"favourite": "rock", "p": 1}}
    population = {"train": [rock], "heldout": [], "guests": endpoint.pool(memory=None)["train"]}
    summary = evaluated(make_experiment(population=population, evaluate={"trials": 4}), "guest")
    results = summary["results"]
    assert summary["tokens"] == 10 * len(endpoint.requests) == 10 * 4 * (3 + 2)
    assert [(row["opponent"], row["reward"]) for row in results[:3]] == [("all", 0), ("all", 1), ("all", 1)]
    assert len(results) == 6


@pytest.mark.parametrize(("thought", "forfeits"), [("Perhaps", True), ("Hmm.</think>", False)])
def test_a_reply_that_is_cut_off_may_be_all_thought(endpoint, thought, forfeits):
    endpoint.say, endpoint.ending = lambda body: f"{thought} <action>rock</action>, or else", "length"
    assert {episode.out_of_turns is not None for episode in episodes_against(endpoint)} == {forfeits}


@pytest.mark.parametrize("fault", [429, 503, 200, "hang up"])
def test_a_passing_outage_changes_no_result(endpoint, fault, monkeypatch):
    endpoint.fault = lambda number: fault if number in (1, 5) else None
    bumpy = episodes_against(endpoint)
    assert len(endpoint.requests) == 9 + 2
    monkeypatch.setenv("MAGE_WORK_DIR", "elsewhere")
    assert episodes_against(endpoint) == bumpy
    assert len(endpoint.requests) == 9 + 2 + 9


def test_after_a_long_outage_or_a_spent_budget_the_run_resumes_and_pays_for_nothing_twice(endpoint, connected):
    def run(out="outputs", **options):
        population = endpoint.pool(concurrency=1, **options)
        Path("params.yaml").write_text(json.dumps(merged(SMALL, population=population, train={"iterations": 2})))
        train("params.yaml", out)
        return digest_path(Path(out, "train/rollouts/000002/episodes.parquet"))

    endpoint.fault = lambda number: 500 if number == 5 else None
    with pytest.raises(MageError, match=r"answered 500.*Run again") as failure:
        run(patience=0)
    with pytest.raises(MageError, match="used 110 tokens of its token_budget of 105"):
        run(token_budget=105)
    resumed = run(token_budget=1000)
    assert len(endpoint.requests) == 2 * 9 + 1
    assert resumed == run("unbroken")
    assert "bad Bearer [key]" in str(failure.value)
    assert not [file for file in Path().rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]


def test_the_rate_limit_holds_across_clients(endpoint):
    started = time.time()
    for client in range(2):
        endpoint.ask(range(4 * client, 4 * client + 4), requests_per_minute=1200)
    times = sorted(request["at"] for request in endpoint.requests)
    assert len(times) == 8
    assert all(at - started >= 0.05 * number for number, at in enumerate(times))


def test_requests_run_concurrently(endpoint):
    together = threading.Barrier(4, timeout=30)
    endpoint.say = lambda body: str(together.wait())
    replies = endpoint.ask(range(4), concurrency=4, patience=0)
    assert sorted(reply.text for reply in replies) == ["0", "1", "2", "3"]


@pytest.mark.parametrize(
    ("status", "message"),
    [(401, "Check the key in CHAT_KEY"), (403, "denied access, with 403: .*bad Bearer"), (400, "answered 400")],
)
def test_a_refusal_is_not_retried_and_hides_the_key(endpoint, status, message):
    endpoint.fault = lambda number: status
    with pytest.raises(MageError, match=message) as failure:
        endpoint.ask(range(5), concurrency=1)
    assert len(endpoint.requests) == 1
    assert KEY not in str(failure.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"url": f"http://me:{KEY}@127.0.0.1/v1"}, "no password"),
        ({"url": "127.0.0.1:8000"}, "should look like"),
        (
            {"body": {"data_sources": [{"parameters": {"api_key": KEY}}]}},
            r"data_sources\[0\].parameters.api_key would be",
        ),
        ({"body": {"sources": [{"authentication": {"key": KEY[3:]}}]}}, "would be stored"),
        ({"body": {"headers": [["Other", f"Bearer {KEY}"]]}}, "would be stored"),
        ({"api_key_env": KEY}, "not the key itself"),
        ({"api_key_env": "NOT_SET"}, "needs a key in the environment variable NOT_SET"),
    ],
)
def test_bad_options_get_a_message_that_repeats_no_secret(endpoint, options, message):
    with pytest.raises(InputError, match=message) as failure:
        episodes_against(endpoint, **options)
    assert KEY not in str(failure.value)


def booked():
    [ledger] = Path("store").glob("*/ledger.json")
    return read_json(ledger)["tokens"]


def test_the_fields_that_a_reasoning_model_rejects_are_replaced_or_left_out(endpoint, capsys):
    def refuse(body):
        for name in sorted({"max_tokens", "temperature", "seed"} & {*body}):
            return 400, {"message": f"Unsupported parameter: '{name}'.", "param": name}
        return None

    endpoint.refuse = refuse
    for seed in range(3):
        endpoint.ask([seed], max_tokens=99)
    assert (len(endpoint.requests), endpoint.requests[-1]["max_completion_tokens"]) == (3 + 3, 99)
    assert capsys.readouterr().err.count("Warning") == 3


def test_a_value_that_is_out_of_range_is_not_quietly_left_out(endpoint):
    endpoint.refuse = lambda body: (400, {"message": "temperature must be at most 1", "param": "temperature"})
    with pytest.raises(MageError, match="at most 1"):
        endpoint.ask(temperature=2)


def test_content_in_parts_is_read_without_its_thinking(endpoint):
    endpoint.say = lambda _: [
        {"type": "thinking", "thinking": []},
        {"type": "text", "text": "Pa"},
        {"type": "text", "text": "per"},
    ]
    assert ([reply.text for reply in endpoint.ask()], booked()) == (["Paper"], 10)


def test_an_answer_that_cannot_be_read_still_spends_the_budget(endpoint):
    endpoint.say = lambda _: 7
    with pytest.raises(MageError, match="used 20 tokens of its token_budget of 15"):
        endpoint.ask(token_budget=15)


def test_a_filtered_prompt_costs_one_turn_and_not_the_run(endpoint, capsys):
    endpoint.refuse = lambda _: len(endpoint.requests) == 1 and (400, {"code": "content_filter", "message": "No."})
    assert (
        sum(episode.out_of_turns is not None for episode in episodes_against(endpoint)) == 4
    )  # The trials of one group.
    assert "has filtered" in capsys.readouterr().err


def test_a_spent_quota_is_not_retried(endpoint):
    endpoint.refuse = lambda _: (429, {"code": "insufficient_quota", "message": "Pay."})
    with pytest.raises(MageError, match="has spent its quota"):
        endpoint.ask()
    assert len(endpoint.requests) == 1


def test_a_local_endpoint_gets_nothing_that_is_meant_for_openai_and_needs_no_proxy(endpoint, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: private")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with Endpoint() as proxy:  # It never answers.
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.server_port}")
        endpoint.ask(api_key_env=None, patience=0, timeout=20)
    assert "private" not in str(endpoint.headers)
    assert endpoint.requests[0]["key"] is None


@pytest.mark.parametrize(
    ("style", "replies"),
    [
        ("direct", {" paper", " rock, I think."}),
        ("reasoning", {"Hm.\n<action>paper</action>", "Hm.\n<note>Note: they like to play rock, I think.</note>"}),
    ],
)
def test_a_chat_model_teaches_its_actions_notes_and_thoughts(endpoint, style, replies):
    def say(body):
        asks_for_note = "<note>" in body["messages"][-1]["content"]
        return "Hm. <note>rock, I think.</note>" if asks_for_note else "Hm. <action>Paper</action>"

    endpoint.say = say
    experiment = make_experiment(
        population={"guests": endpoint.pool()["train"]},
        rollout={"style": style, "max_reply_tokens": 64},
        warmup={"teacher": "guest", "facts": False, "trials": 2},
    )
    examples = taught_in(experiment)
    assert len(examples) == len(endpoint.requests) == 2 * (3 + 2)
    assert {example.reply for example in examples} == replies
    assert "rock, I think." in examples[-1].prompt
