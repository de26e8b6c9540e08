import re
from pathlib import Path

import pytest
from pytest import approx
from support import command, make_setup, write_params

from mage_pipeline.envs.games.webshop.catalogue import Goal, read_products, sample_files, split_goals
from mage_pipeline.storage.files import digest_path, write_json

pytestmark = [pytest.mark.extra, pytest.mark.usefixtures("in_tmp_path")]
PRODUCTS = read_products(*sample_files())


@pytest.fixture
def search():
    """Imported late, since it needs the extra, and this file is collected without it."""
    from mage_pipeline.envs.games.webshop import search

    return search


def do(game, text):
    game.step(game.read_action(text))
    return game.observe(0).split("\n", 2)[2]


def shop(game):
    """From the text alone."""
    wish = game.observe(0).splitlines()[0]
    kind, first, second = re.search(r"me a (\w+) that has (\w+ \w+) and (\w+ \w+)", wish).groups()
    for asin in re.findall(r"\[(s\d+)\]", do(game, f"search[{first} {kind} {second}]")):
        page = do(game, f"click[{asin}]") + do(game, "Click[Features]")
        do(game, "click[< Prev]")
        if first in page.lower() and second in page.lower():
            for value in re.findall(r"(?:color|size): ([^,]+)", wish):
                do(game, f"click[{value}]")
            return do(game, "**click[Buy Now]**")
        do(game, "click[< prev]")
    return None


def test_a_solver_wins_every_sample_goal_within_its_turns():
    setup = make_setup(env={"name": "webshop"})
    goals = setup.game.start(0).shop.goals
    assert (len(goals["train"]), len(goals["test"])) == (68, 16)
    assert not {goal.text for goal in goals["train"]} & {goal.text for goal in goals["test"]}
    for goal in goals["train"] + goals["test"]:
        game = setup.game.start(0)
        game.goal = goal
        shop(game)
        assert (game.to_move(), game.score(0)) == (None, 10)
        assert len(game.actions) <= game.max_turns


def test_pages_and_what_stays_chosen():
    game = make_setup(env={"name": "webshop"}).game.start(0)
    assert [game.read_action(text) for text in ("search[shirt", "click[buy now]", "search[a] or search[b]")] == [
        None
    ] * 3
    assert (game.legal_actions(), game.read_action(" red  shirt")) == ([], "search[red shirt]")
    assert "of 0 results" in do(game, "search[the]")
    do(game, "click[back to search]")
    assert do(game, "search[plain]").startswith("[back to search] [next >]\nPage 1, of 24 results.")
    do(game, "click[next >]")
    assert do(game, "click[next >]").count("$") == 4
    assert game.read_action("click[next >]") is game.read_action("search[shirt]") is None
    do(game, "click[back to search]")
    do(game, "search[long sleeves]")
    for label in ("s000000000", "small", "x-large", "description", "< prev"):
        page = do(game, f"click[{label}]")
    assert "Chosen: x-large" in page
    do(game, "click[< prev]")
    assert "Chosen: nothing" in do(game, "click[s000000000]")


def test_the_score(search):
    shirt, other_shirt, tea = PRODUCTS[0], PRODUCTS[1], PRODUCTS[-1]
    goal = Goal(shirt, {"size": "x-large"}, 1000)
    assert search.grade(goal, shirt, {"size": "x-large"}) == 1
    assert search.grade(goal, shirt, {"size": "large"}) == 3 / 4
    assert search.grade(goal._replace(cap=1), other_shirt, {"size": "x-large"}) == 2 / 4
    assert search.grade(goal, tea._replace(title="Tea"), {}) == 0
    assert search.grade(goal, tea._replace(attributes=["Sleeve long"], title="Long"), {}) == 2 / 4
    wordy = goal._replace(product=shirt._replace(title=" ".join(letter * 3 for letter in "bcdefghijklm")))
    assert [search.grade(wordy, tea._replace(title=title), {}) for title in ("bbb", "bbb ccc")] == approx(
        [0.1 / 4, 0.5 / 4]
    )


def test_the_public_files_quirks():
    [item, *_], instructions = sample_files()
    odd = {
        "small_description": "One line",
        "pricing": "",
        "query": " Shirt ",
        "customization_options": {"Color": [{"value": "Red/Blue"}], "Fit": None},
    }
    items = [
        item | odd,
        item,
        item | {"asin": "nan"},
        item | {"asin": "X" * 11},
        item | {"asin": "B", "pricing": "$1,200.50$1,300.00"},
    ]
    first, second = read_products(items, instructions)
    assert (first.bullets, first.price, first.query, first.options) == (
        ["One line"],
        100,
        "shirt",
        {"color": ["red | blue"]},
    )
    assert 1200.5 < second.price < 1300
    [goal] = split_goals([first, second])["train"]
    assert goal.cap in (120, 130, 140)
    many = split_goals([PRODUCTS[0]._replace(asin=str(n)) for n in range(1000)])
    assert (len(many["test"]), len(many["train"])) == (500, 5500)


def test_a_users_files_are_indexed_once_and_again_when_they_change(search, monkeypatch):
    built, real = [], search.build_shop
    monkeypatch.setattr(search, "build_shop", lambda *arguments: built.append(1) or real(*arguments))
    env, (items, instructions) = {"name": "webshop", "options": {"data": "shop"}}, sample_files()
    write_params(env=env)
    assert "princeton-nlp/WebShop" in command("eval", "--agent", "random", status=2)
    write_json(Path("shop/items_ins_v2_1000.json"), instructions)
    for count in (24, 24, 12):
        write_json(Path("shop/items_shuffle_1000.json"), items[:count])
        assert len(make_setup(env=env).game.start(0).shop.products) == count
    assert len(built) == 2
    real(PRODUCTS[:12], Path("again"))
    assert digest_path(Path("again")) == digest_path(make_setup(env=env).game.prepare_data())
    write_json(Path("shop/items_shuffle_1000.json"), [{"title": "x"}])
    assert "not WebShop's files" in command("eval", "--agent", "random", status=2)
