"""A few small houses in ALFWorld's own format, so that the game runs with no download."""

from itertools import product
from pathlib import Path
from random import Random

from mage_pipeline.storage.files import read_text, write_json

TASK_TYPES = {
    "pick": "pick_and_place_simple",
    "look": "look_at_obj_in_light",
    "clean": "pick_clean_then_place_in_recep",
    "heat": "pick_heat_then_place_in_recep",
    "cool": "pick_cool_then_place_in_recep",
    "pick_two": "pick_two_obj_and_place",
}
_HOUSES = {"train": 4, "valid_seen": 1, "valid_unseen": 1}
"""How many houses each type of task has in each split."""
_USUAL = (("Apple", "Potato", "Mug", "Bowl"), ("CounterTop", "Shelf", "Cabinet"))
_UNSEEN = (("Tomato", "Egg", "Cup", "Plate"), ("DiningTable", "Dresser", "Drawer"))
_TREATMENTS = {
    "clean": ("SinkBasin", "clean", "isClean"),
    "heat": ("Microwave", "hot", "isHot"),
    "cool": ("Fridge", "cool", "isCool"),
}
_OPENABLE = ("Cabinet", "Drawer", "Microwave", "Fridge")


def write_samples(root: Path) -> None:
    from alfworld.info import ALFRED_PDDL_PATH, ALFRED_TWL2_PATH  # It needs the extra.

    domain, grammar = read_text(Path(ALFRED_PDDL_PATH)), read_text(Path(ALFRED_TWL2_PATH))
    for (split, count), task in product(_HOUSES.items(), TASK_TYPES):
        for number in range(count):
            problem, wording = _house(
                task, *(_UNSEEN if split == "valid_unseen" else _USUAL), Random(f"{split} {task} {number}")
            )
            folder = root / split / f"{TASK_TYPES[task]}-{number}" / "trial"
            game = {"pddl_domain": domain, "grammar": grammar.replace("UNKNOWN GOAL", wording), "pddl_problem": problem}
            write_json(folder / "game.tw-pddl", game | {"solvable": True})
            write_json(folder / "traj_data.json", {"task_type": TASK_TYPES[task]})


def _house(task: str, things: tuple[str, ...], furniture: tuple[str, ...], rng: Random) -> tuple[str, str]:
    """The problem in PDDL, and its goal in words."""
    wanted, spare = rng.sample(things, 2)
    destination, *stores = rng.sample(furniture, len(furniture))
    places = {kind: _named(kind, number) for number, kind in enumerate([*furniture, *_TREATMENTS.get(task, ())[:1]])}
    contents = [(wanted, rng.choice(stores)) for _ in range(1 + (task == "pick_two"))] + [
        (spare, rng.choice(furniture))
    ]
    if task == "look":
        contents.append(("DeskLamp", furniture[0]))
    items = {_named(kind, number): (kind, place) for number, (kind, place) in enumerate(contents)}

    facts = ["atLocation agent1 middle"]
    for kind, place in places.items():
        facts += [f"receptacleType {place} {kind}Type", f"receptacleAtLocation {place} at{kind}"]
        if kind in _OPENABLE:
            facts.append(f"openable {place}")
        facts += [f"canContain {kind}Type {thing}Type" for thing in things]
    for item, (kind, place) in items.items():
        facts += [
            f"objectType {item} {kind}Type",
            f"inReceptacle {item} {places[place]}",
            f"objectAtLocation {item} at{place}",
        ]
        uses = ("toggleable",) if kind == "DeskLamp" else ("pickupable", "cleanable", "heatable", "coolable")
        facts += [f"{use} {item}" for use in uses]
    objects = {
        "agent": ["agent1"],
        "location": ["middle", *(f"at{kind}" for kind in places)],
        "receptacle": places.values(),
        "object": items,
        # The domain names these, so every problem must declare them.
        "rtype": [f"{kind}Type" for kind in (*furniture, "SinkBasin", "Microwave", "Fridge")],
        "otype": [f"{kind}Type" for kind in (*things, "DeskLamp", "Knife", "ButterKnife")],
    }
    declared = " ".join(f"{name} - {kind}" for kind, names in objects.items() for name in names)
    goal, wording = _goal(task, wanted, destination)
    start = " ".join(f"({fact})" for fact in facts)
    return (
        f"(define (problem chore) (:domain alfred) (:objects {declared}) (:init {start}) (:goal {goal}))",
        wording.lower(),
    )


def _goal(task: str, thing: str, place: str) -> tuple[str, str]:
    is_thing, is_place = f"(objectType ?o {thing}Type)", f"(receptacleType ?r {place}Type) (inReceptacle ?o ?r)"
    if task == "look":
        lit = "(holds ?a ?o) (isToggled ?p) (inReceptacle ?p ?r) (receptacleAtLocation ?r ?l) (atLocation ?a ?l)"
        variables, conditions, wording = (
            "?a - agent ?l - location ?p - object",
            lit,
            f"look at {thing} under the desklamp",
        )
    elif task == "pick_two":
        second = f"(objectType ?p {thing}Type) (inReceptacle ?p ?r) (not (= ?o ?p))"
        variables, conditions, wording = "?p - object", f"{is_place} {second}", f"put two {thing} in {place}"
    elif task in _TREATMENTS:
        _, adjective, state = _TREATMENTS[task]
        variables, conditions, wording = "", f"{is_place} ({state} ?o)", f"put a {adjective} {thing} in {place}"
    else:
        variables, conditions, wording = "", is_place, f"put some {thing} in {place}"
    return f"(exists (?o - object ?r - receptacle {variables}) (and {is_thing} {conditions}))", wording


def _named(kind: str, number: int) -> str:
    """ALFWorld's names carry a position, and its basins are parts of a sink."""
    position = f"_bar__plus_{number:02}_dot_00_bar__plus_00_dot_00_bar__plus_00_dot_00"
    return f"Sink{position}_bar_SinkBasin" if kind == "SinkBasin" else kind + position
