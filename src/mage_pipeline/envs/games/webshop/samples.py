"""A small generated catalogue in the format of WebShop's files, so that the game runs with no download."""

from itertools import combinations
from random import Random
from typing import Any

_KINDS = {
    "shirt": ("Clothing", ("long sleeve", "machine wash", "slim fit", "soft cotton"), ("small", "large", "x-large")),
    "backpack": ("Luggage", ("water resistant", "padded straps", "laptop pocket", "light weight"), ("20 l", "35 l")),
    "lamp": ("Home", ("touch control", "warm light", "solid wood", "energy saving"), ()),
    "tea": ("Grocery", ("caffeine free", "loose leaf", "fair trade", "gift box"), ("100 g", "250 g")),
}
_COLOURS = ("black", "red", "green", "navy/white")


def sample_files() -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """The items, and the instructions by asin."""
    rng, items, instructions = Random(0), list[dict[str, Any]](), {}
    for kind, (category, features, sizes) in _KINDS.items():
        for first, second in combinations(features, 2):
            asin, price = f"S{len(items):09}", rng.randrange(8, 90)
            options = {"Color": () if kind == "tea" else rng.sample(_COLOURS, 2), "Size": sizes}
            items.append(
                {
                    "asin": asin,
                    "name": f"{first} {kind}, model {len(items) + 1}".title(),
                    "full_description": f"A plain {kind} for every day.",
                    "small_description": [second.capitalize(), "Ships in a week"],
                    "pricing": f"${price}.99" + (f" - ${price + 6}.99" if sizes else ""),
                    "category": category.lower(),
                    "query": kind,
                    "product_category": f"{category} \u203a {kind.title()}",
                    "customization_options": {
                        name: [{"value": value, "image": None} for value in values] or None
                        for name, values in options.items()
                    },
                }
            )
            instructions[asin] = {
                "attributes": [first, second],
                "instruction": f"Find me a {kind} that has {first} and {second}.",
                "instruction_attributes": [first, second],
            }
    return items, instructions
