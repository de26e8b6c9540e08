"""A game's tools."""

import asyncio
import json
import time
from copy import copy
from pathlib import Path

import pytest
from support import BACKEND, ROOT, PlainRun, Puppet, command, make_experiment, play, puppet_player
from typer.testing import CliRunner

from mage_pipeline import Agent
from mage_pipeline.cli import app
from mage_pipeline.envs.tools import Call, describe, run_tool
from mage_pipeline.extensions.tools import has_tool_format, read_call
from mage_pipeline.models.tokenizer import Tokenizer

GAME = ROOT / "examples/code_word.py"
CALL = 'Let me look.\n<tool_call>{"name": "find_words", "arguments": {"pattern": "ca.e"}}</tool_call>'
OWN_FORMAT = (
    "{% if tools %}TOOLS {{ tools | tojson }}\n{% endif %}{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}CALL {{ call.function | tojson }}{% endfor %}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n\n"
)


def first_trial(say, template=None):
    rollout = {"style": "reasoning", "max_reply_tokens": 200, "groups": 1, "group_size": 2}
    experiment = make_experiment(
        env={"name": f"{GAME}:CodeWord", "max_turns": 1}, trial={"episodes": 1}, rollout=rollout
    )
    player = puppet_player(experiment.setup(), say)
    if template:
        player.style.tokenizer = Tokenizer(backend := copy(BACKEND))
        backend.chat_template = template
    played = play(experiment.setup(), player)
    return [step for step in played.steps if step.trial == 0], played.episodes[0]


def look_then_guess(prompt):
    return "<action>cake</action>" if '["cake", "care"]' in prompt else CALL


def test_a_call_spends_no_turn_and_its_result_is_in_the_prompt_and_never_in_a_reply():
    (call, guess), episode = first_trial(look_then_guess)
    assert (episode.actions, call.status, call.valid, call.reward) == (["cake"], "ok", True, 0)
    assert '"description": "List the words' in call.prompt
    assert [BACKEND.decode(step.reply_ids) for step in (call, guess)] == [CALL, "<action>cake</action>"]
    assert call.anchor != guess.anchor


def test_a_model_with_a_format_of_its_own_is_told_in_that():
    (call, guess), _ = first_trial(look_then_guess, OWN_FORMAT)
    assert call.prompt.startswith('TOOLS [{"type": "function"')
    assert guess.prompt.removeprefix(call.prompt) == (
        'Let me look.CALL {"name": "find_words", "arguments": {"pattern": "ca.e"}}<|im_end|>\n'
        '<|im_start|>tool\n["cake", "care"]<|im_end|>\n<|im_start|>assistant\n'
    )
    (backend := copy(BACKEND)).chat_template = OWN_FORMAT.replace("call.function | tojson", "call.function.name")
    assert not has_tool_format(Tokenizer(backend))


def test_a_call_past_the_limit_is_an_invalid_reply():
    steps, episode = first_trial(lambda _: CALL)
    assert [step.valid for step in steps] == [True, True, False]
    assert ["your last call" in step.prompt for step in steps] == [False, False, True]
    assert episode.out_of_turns == 0


def test_an_action_beside_a_call_is_a_guess_and_is_not_played():
    guess = f"{CALL}\nIt gave dark.\n<action>dark</action>"
    steps, episode = first_trial(lambda prompt: "<action>cake</action>" if "which gave" in prompt else guess)
    assert (episode.actions, steps[0].branch_point) == (["cake"], None)
    patterns = iter(["ca.e", "ca.e", "da..", "da..", "la..", "la.."])  # Two trials are asked in turn.
    steps, episode = first_trial(lambda _: guess.replace("ca.e", next(patterns)))
    assert (episode.actions, steps[-1].status) == ([], "illegal")


def test_a_reply_may_quote_the_call_that_it_has_made():
    _, episode = first_trial(lambda prompt: CALL + "<action>cake</action>" * ("which gave" in prompt))
    assert episode.actions == ["cake"]


def test_a_call_within_a_thought_that_the_template_opened_is_not_made():
    template = "{{ messages[0].content }}<think>\n"
    assert [step.answer for step in first_trial(lambda _: CALL, template)[0]] == [None]
    assert first_trial(lambda _: f"Hm.</think>{CALL}", template)[0][0].answer.startswith('{"name": "find_words"')


def test_words_in_any_script_reach_the_model_as_they_are():
    def words(stem: str):
        """Nennt die Wörter."""
        return {"found": [stem, "東京\u00a0\u200d"]}

    call = read_call('{"name": "words", "arguments": {"stem": "Größe \\ud800"}}')
    assert run_tool({"words": words}, call, 1).result == '{"found": ["Größe ?", "東京\u00a0\u200d"]}'
    assert "Wörter" in describe(words)


def test_an_async_tool_is_awaited_within_its_time_and_from_a_running_loop():
    async def nap(seconds: float):
        await asyncio.sleep(seconds)
        return "rested"

    async def host(seconds, limit):
        return run_tool({"nap": nap}, Call("nap", json.dumps({"seconds": seconds})), limit).result

    assert asyncio.run(host(0, limit=0)) == "rested"
    assert asyncio.run(host(600, limit=0.1)) == "Error: no result within 0.1 seconds."


@pytest.mark.parametrize(
    "reply",
    [
        '<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>',
        '{"name": "f", "parameters": {"x": 1}}',
        '[TOOL_CALLS][{"name": "f", "arguments": {"x": 1}}]',
        '<think>{"name": "g", "arguments": {}}</think>```json\n{"name": oops} {"arguments": {"x": 1}, "name": "f"}',
    ],
)
def test_calls_are_read_in_the_usual_formats(reply):
    assert read_call(reply)[:2] == ("f", '{"x": 1}')


def wait(seconds: float):
    time.sleep(seconds)
    return "x" * 9999


@pytest.mark.parametrize(
    ("name", "arguments", "result"),
    [
        ("wait", {"seconds": 60}, "Error: no result within 0.2 seconds."),
        ("wait", {"seconds": -1}, "Error: ValueError: sleep length must be non-negative"),
        ("wait", {}, "Error: seconds: Missing required argument."),
        ("reset", {}, "Error: the tools are wait."),
        ("wait", {"seconds": 0}, "x" * 2000 + " [Cut here: 7,999 more characters are left out.]"),
    ],
    ids=range(5),
)
def test_what_goes_wrong_comes_back_as_text(name, arguments, result):
    assert run_tool({"wait": wait}, Call(name, json.dumps(arguments)), 0.2).result == result


@pytest.mark.usefixtures("in_tmp_path")
@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("pattern: str", "pattern", "has no type"),
        ("        if len(pattern)", "        self.guesses.append('bake')\n        if len(pattern)", "changed the game"),
        ("        if len(pattern)", "        return Random().random()\n        if len(pattern)", "two results"),
    ],
)
def test_check_env_checks_the_tools(old, new, complaint):
    assert "ok      tools answer" in command("check-env", f"{GAME}:CodeWord", "--seeds", 2)
    Path("game.py").write_text(GAME.read_text().replace(old, new))
    result = CliRunner().invoke(app, ["check-env", "game.py:CodeWord", "--seeds", "2"])
    assert (result.exit_code, complaint in result.stdout) == (1, True)


@pytest.mark.usefixtures("in_tmp_path")
def test_an_agent_calls_the_tools_of_a_users_program():
    def find_words(pattern: str):
        return ["cake", "care"] if pattern == "ca.e" else []

    agent = Agent(PlainRun(make_experiment(rollout={"style": "reasoning", "max_reply_tokens": 200})).checkpoint.folder)
    agent._model.engine = Puppet(look_then_guess)
    assert agent.act("", tools=[find_words]) == "cake"
