"""WebShop's products and goals: reading the authors' files, and a small generated catalogue in their format."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, product
from random import Random
from typing import Any, NamedTuple

_HELD_OUT = 500


class Product(NamedTuple):
    asin: str
    title: str
    description: str
    bullets: Sequence[str]
    price: float
    query: str
    categories: Sequence[str]
    options: Mapping[str, Sequence[str]]
    attributes: Sequence[str]
    instruction: str
    wanted: Sequence[str]
    """The attributes that its instruction asks for."""


class Goal(NamedTuple):
    product: Product
    options: Mapping[str, str]
    cap: int

    @property
    def text(self) -> str:
        options = ", and ".join(f"{name}: {value}" for name, value in self.options.items())
        wish = self.product.instruction.strip().rstrip(".") + (f" with {options}" if options else "")
        return f"{wish}, and price lower than {self.cap}.00 dollars"


def read_products(items: Sequence[Mapping[str, Any]], instructions: Mapping[str, Any]) -> list[Product]:
    products: dict[str, Product] = {}
    for item in items:
        asin = str(item["asin"])
        if asin != "nan" and len(asin) <= 10 and asin not in products:
            products[asin] = _read_product(asin, item, instructions.get(asin) or {})
    return list(products.values())


def _read_product(asin: str, item: Mapping[str, Any], about: Mapping[str, Any]) -> Product:
    bullets = item.get("small_description") or []
    prices = [
        float(price.replace(",", "")) for price in re.findall(r"\$\s*(\d[\d,]*(?:\.\d+)?)", item.get("pricing") or "")
    ]
    options = {
        name.lower(): list(
            dict.fromkeys(" ".join(value["value"].replace("/", " | ").lower().split()) for value in values)
        )
        for name, values in (item.get("customization_options") or {}).items()
        if values
    }
    return Product(
        asin=asin,
        title=" ".join(item["name"].split()),
        description=item.get("full_description") or "",
        bullets=[bullets] if isinstance(bullets, str) else bullets,
        price=round(Random(asin).uniform(prices[0], prices[:2][-1]), 2) if prices else 100.0,
        query=item["query"].lower().strip(),
        categories=[part.strip() for part in item["product_category"].split("\u203a")],
        options={name: [value for value in values if value] for name, values in options.items() if any(values)},
        attributes=about.get("attributes") or [],
        instruction=about.get("instruction") or "",
        wanted=about.get("instruction_attributes") or [],
    )


def split_goals(products: Sequence[Product]) -> dict[str, list[Goal]]:
    """The first 500 of one fixed shuffle are held out, or a fifth of a small catalogue's."""
    goals = [goal for product in products if product.instruction and product.wanted for goal in _goals(product)]
    Random(0).shuffle(goals)
    held = min(_HELD_OUT, len(goals) // 5)
    return {"test": goals[:held], "train": goals[held:]}


def _goals(item: Product) -> Iterator[Goal]:
    lowest, names = 10 * int(item.price // 10 + 1), sorted(item.options)
    cap = max(Random(f"cap {item.asin}").sample(range(lowest, lowest + 40, 10), 2))
    for values in product(*(item.options[name] for name in names)):
        yield Goal(item, dict(zip(names, values, strict=True)), cap)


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
