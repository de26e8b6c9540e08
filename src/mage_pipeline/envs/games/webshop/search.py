"""The shop's index, and how well a purchase meets a goal."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path

import bm25s
import numpy as np
from bm25s.stopwords import STOPWORDS_EN
from rapidfuzz.fuzz import token_set_ratio
from Stemmer import Stemmer

from mage_pipeline.envs.games.webshop.catalogue import Goal, Product, split_goals
from mage_pipeline.storage.files import FORMAT, read_record, write_json

_STEMMER, _MOST_HITS = Stemmer("english"), 50


def _words(text: str) -> list[str]:
    return [word for word in re.findall(r"\w+", text.lower()) if word not in STOPWORDS_EN]


def build_shop(products: Sequence[Product], folder: Path) -> None:
    texts = (
        " ".join(
            [
                product.title,
                product.description,
                *product.bullets[:1],
                *(f"{name} {' '.join(values)}" for name, values in product.options.items()),
            ]
        )
        for product in products
    )
    vocabulary: dict[str, int] = {}  # Numbered here, so that the same data gives the same files.
    ids = [
        [vocabulary.setdefault(stem, len(vocabulary)) for stem in _STEMMER.stemWords(_words(text))] for text in texts
    ]
    index = bm25s.BM25(k1=0.9, b=0.4)
    index.index((ids, vocabulary), show_progress=False)
    index.save(folder / "index", show_progress=False)
    write_json(folder / "products.json", {"format": FORMAT, "products": [product._asdict() for product in products]})


class Shop:
    def __init__(self, folder: Path) -> None:
        self.products = [Product(**product) for product in read_record(folder / "products.json")["products"]]
        self.goals = split_goals(self.products)
        self._index = bm25s.BM25.load(folder / "index", show_progress=False)

    def search(self, query: str) -> list[Product]:
        if not (stems := _STEMMER.stemWords(_words(query))):
            return []
        scores = self._index.get_scores(stems)
        return [self.products[hit] for hit in np.argsort(-scores, kind="stable")[:_MOST_HITS] if scores[hit] > 0]


open_shop = lru_cache(maxsize=2)(Shop)


def grade(goal: Goal, bought: Product, chosen: Mapping[str, str]) -> float:
    """How well a purchase meets the goal, from 0 to 1."""
    text = " ".join([bought.title, *bought.bullets, bought.description]).lower()
    checks = [
        *(
            wish.lower() in text or any(token_set_ratio(wish.lower(), has.lower()) > 85 for has in bought.attributes)
            for wish in goal.product.wanted
        ),
        *(value in chosen.values() for value in goal.options.values()),
        bought.price <= goal.cap,
    ]
    return _likeness(goal.product, bought) * sum(checks) / len(checks)


def _likeness(wanted: Product, bought: Product) -> float:
    """The original WebShop compares the titles' nouns. Without a tagger, we compare their words of letters."""
    asked, got = ({word for word in _words(product.title) if word.isalpha()} for product in (wanted, bought))
    shared = len(asked & got) / len(asked) if asked else 0.2
    if shared < 0.1:
        return 0.1 if shared else 0.0
    alike = wanted.query == bought.query or len({*wanted.categories} & {*bought.categories}) >= 2
    return 1.0 if alike or shared > 0.2 else 0.5
