from itertools import pairwise
from random import Random

import pytest
from pytest import approx
from support import make_setup

from mage_pipeline.envs.games.sokoban import Room, Solver, _search_backwards
from mage_pipeline.errors import InputError

STRIDES = {"up": -6, "down": 6, "left": -1, "right": 1}


def solve(picture):
    """A search forwards, from the text alone."""
    cells = picture.split()
    floor, targets, boxes = (
        frozenset(n for n, cell in enumerate(cells) if cell in kinds) for kinds in ("-.$*@+", ".*+", "$*")
    )
    queue = [(next(n for n, cell in enumerate(cells) if cell in "@+"), boxes)]
    paths = {queue[0]: []}
    for player, boxes in queue:
        if boxes == targets:
            return paths[player, boxes]
        for name, stride in STRIDES.items():
            ahead = player + stride
            moved = boxes - {ahead} | {ahead + stride} if ahead in boxes else boxes
            if ahead in floor and moved <= floor and len(moved) == len(boxes) and (ahead, moved) not in paths:
                paths[ahead, moved] = [*paths[player, boxes], name]
                queue.append((ahead, moved))
    return None


@pytest.mark.parametrize(("family", "boxes"), [("one_box", 1), ("two_boxes", 2), ("three_boxes", 3)])
def test_a_solver_wins_every_sokoban_room_within_its_turns(family, boxes):
    setup, rooms = make_setup(env={"name": "sokoban"}), set()
    for seed in range(100):
        game = setup.game.start(seed, family)
        rooms.add(picture := game.observe(0))
        moves = solve(picture)
        assert picture.count("$") == boxes
        assert 5 <= len(moves) <= 3 * game.max_turns
        for start in range(0, len(moves), 3):
            game.step(game.read_action(f"**{', '.join(moves[start : start + 3]).title()}**"))
        assert (game.to_move(), game.succeeded(0)) == (None, True)
        assert game.score(0) == approx(10 + boxes - 0.1 * len(moves))
    assert len(rooms) > 95


def test_a_sokoban_episode_ends_exactly_when_the_room_cannot_be_solved():
    setup, stuck = make_setup(env={"name": "sokoban"}), 0
    for seed in range(60):
        game = setup.game.start(seed)
        for action in game.legal_actions()[seed::7]:
            if game.to_move() is not None:
                game.step(action)
                assert (game.to_move() is None) == (solve(game.observe(0)) in (None, []))
        stuck += "stuck" in game.recap(0)
    assert stuck > 10


def test_sokoban_sums_a_turns_rewards_and_stops_at_the_win():
    game = make_setup(env={"name": "sokoban"}).game.start(0)
    floor, targets = frozenset([*range(7, 11), *range(13, 17), *range(19, 23)]), frozenset([15])
    game.room = Room(floor, targets, (13, frozenset([14])), _search_backwards(floor, targets, 6))
    game.player, game.boxes = game.room.start
    game.step("left, right, right")
    assert (game.moves, game.score(0)) == (["left", "right"], 10.8)
    assert [game.read_action(text) for text in ("up, up, up, up", "up or down", "north", "UP down")] == [
        None,
        None,
        None,
        "up, down",
    ]


@pytest.mark.parametrize(
    ("name", "options", "turns"),
    [("sokoban", {}, 7), ("sokoban", {"longest": 40}, 14), ("minesweeper", {}, 7), ("minesweeper", {"size": 12}, 28)],
)
def test_the_turns_follow_the_size_of_the_puzzle(name, options, turns):
    assert make_setup(env={"name": name, "options": options}).settings.env.max_turns == turns


def test_impossible_puzzles_are_refused():
    with pytest.raises(InputError, match="no room"):
        make_setup(env={"name": "sokoban", "options": {"size": 5, "shortest": 90, "longest": 99}}).game.start(0)
    with pytest.raises(InputError, match="do not fit"):
        make_setup(
            env={"name": "minesweeper"}, population={"train": [{"name": "fields", "options": {"mines": 35}}]}
        ).game.start(0)


def test_minesweeper_pays_for_cells_cascades_and_the_win():
    setup, paid = make_setup(env={"name": "minesweeper"}), set()
    assert setup.settings.trial.redeal is False
    for seed in range(40):
        game = setup.game.start(seed)
        marks = [(0, game.observe(0).count("?"))]
        for row, column in sorted({*game.cells} - game.mines):
            if game.to_move() is not None:
                game.step(game.read_action(f"({row}, {column})"))
                marks.append((game.score(0), game.observe(0).count("?")))
        assert (game.succeeded(0), marks[-1][1], marks[-1][0] - marks[-2][0]) == (True, 3, 10)
        paid |= {(min(was - now, 2), after - before) for (before, was), (after, now) in pairwise(marks[:-1])}
    assert paid == {(0, -1), (1, 0.5), (2, 2)}


def test_minesweeper_counts_neighbours_and_shows_only_the_mine_that_was_hit():
    game = make_setup(env={"name": "minesweeper"}).game.start(0)
    game.mines, game.opened = {(1, 1), (1, 3), (6, 6)}, set()
    for action in ("1,2", "2,1", "1,1"):
        game.step(action)
    assert game.recap(0).splitlines()[1:3] == ["* 2 ? ? ? ?", "1 ? ? ? ? ?"]
    assert (game.to_move(), game.score(0), game.fact(0)) == (None, 0.9, "1,1 is a mine.")


@pytest.mark.parametrize("moves", [1, 3])
def test_sokobans_solver_takes_a_shortest_way_and_its_two_views_agree(moves):
    games = [make_setup(env={"name": "sokoban", "options": {"view": view}}).game for view in ("map", "places")]
    for seed in range(10):
        drawn, listed = (game.start(seed) for game in games)
        cells, names = (
            [row.split() for row in drawn.observe(0).splitlines()],
            {"#": "wall", ".": "target", "$": "box", "@": "me"},
        )
        shown = {f"{names[cells[r][c]]}:{r},{c}" for r in range(1, 5) for c in range(1, 5) if cells[r][c] in names}
        assert shown <= {*listed.observe(0).split()} and len(listed.observe(0).split()) - len(shown) in (0, 2)
        while drawn.to_move() is not None:
            drawn.step(Solver(moves=moves).act(drawn, Random(seed), ()))
        assert (drawn.succeeded(0), len(drawn.moves)) == (True, drawn.room.solvable[drawn.room.start])
