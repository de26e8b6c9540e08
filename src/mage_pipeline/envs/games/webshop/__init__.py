"""The shop's pages."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from random import Random
from typing import ClassVar, Literal

from mage_pipeline.config import OpponentConfig, Section
from mage_pipeline.config.installation import require_extra
from mage_pipeline.config.validation import Name
from mage_pipeline.envs.base import Family, Move, Opponent, Puzzle
from mage_pipeline.envs.games.webshop.catalogue import Product, read_products, sample_files
from mage_pipeline.envs.reading import read_choice
from mage_pipeline.errors import InputError
from mage_pipeline.storage.files import digest_of, digest_path, read_json

_PER_PAGE = 10
_BACK, _PREVIOUS, _NEXT, _BUY = "back to search", "< prev", "next >", "buy now"
_TEXTS = ("description", "features", "reviews")
_ACTION = re.compile(r"\W*(search|click)\W*?\[(.+)\]\W*", re.IGNORECASE | re.DOTALL)


class Goals(Family):
    split: Literal["train", "test"] = "train"


class Browser(Opponent):
    """Random play: it searches for the wish as it is worded, and clicks anything."""

    def act(self, game: "WebShop", rng: Random, earlier: Sequence[Sequence[Move]]) -> str:
        words = " ".join(re.findall(r"[A-Za-z0-9]+", game.goal.product.instruction))
        return rng.choice(game.legal_actions() or [f"search[{words}]"])


class WebShop(Puzzle):
    class Options(Section):
        data: Name | None = None
        """The folder with the two files. Without it, a generated catalogue."""
        items: Name = "items_shuffle_1000.json"
        instructions: Name = "items_ins_v2_1000.json"

    max_turns = 12
    can_run_out = True
    reward_range = (0, 10)
    lists_actions = False
    title = "Shopping online."
    rules = (
        "You shop online for a customer. On the search page, write search[words]. On any other, write click[label], "
        "with one of the labels that the page shows in square brackets. Choose a product's options before you buy it. "
        "Buying ends the game, and you win only if the product, its options and its price all meet the wish."
    )
    action_opener = "Action:"

    opponents: ClassVar[Mapping[str, type[Opponent] | Opponent]] = {
        "random": Browser,
        "goals": Goals,
        "test_goals": Goals(split="test"),
    }
    train_pool = (OpponentConfig(name="goals"),)
    heldout_pool = (OpponentConfig(name="test_goals"),)

    item: Product | None
    chosen: dict[str, str]

    def digest_data(self) -> str:
        require_extra("webshop", "bm25s", "rapidfuzz", "Stemmer")
        return digest_of([digest_path(file) for file in self._files()])

    def prepare(self, folder: Path) -> None:
        from mage_pipeline.envs.games.webshop.search import build_shop  # It needs the extra, here and below.

        items, instructions = map(read_json, self._files()) if self.options.data else sample_files()
        try:
            build_shop(read_products(items, instructions), folder)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"env.options.data: these are not WebShop's files. {type(error).__name__}: {error}"
            ) from None

    def reset(self, seed: int) -> None:
        from mage_pipeline.envs.games.webshop.search import open_shop

        self.shop = open_shop(self.data)
        if not self.shop.goals[self.family.split]:
            raise InputError(f"env.options.data: it has too few goals for a {self.family.split} split.")
        self.goal = Random(seed).choice(self.shop.goals[self.family.split])
        self.actions: list[str] = []
        self.grade: float | None = None
        self._show_results(None, 0)

    def to_move(self) -> int | None:
        return 0 if self.grade is None else None

    def observe(self, seat: int) -> str:
        return f"Wish: {self.goal.text}\nSo far: {'; '.join(self.actions) or 'nothing'}\n{self.anchor(seat)}"

    def anchor(self, seat: int) -> str:
        if self.hits is None:
            return "Search page."
        if not (item := self.item):
            listed = [f"[{product.asin.lower()}] {product.title} ${product.price:.2f}" for product in self._listed()]
            lines = [f"Page {self.page + 1}, of {len(self.hits)} results.", *listed]
        elif self.text:
            lines = [
                {"description": item.description, "features": "\n".join(item.bullets)}.get(self.text) or "Nothing here."
            ]
        else:
            lines = [f"{name}: {_bracketed(values)}" for name, values in item.options.items()]
            lines += [
                item.title,
                f"Price: ${item.price:.2f}",
                f"Chosen: {', '.join(self.chosen.values()) or 'nothing'}",
            ]
            lines.append(_bracketed([*_TEXTS, _BUY]))
        return "\n".join([_bracketed(self._navigation()), *lines])

    def legal_actions(self) -> Sequence[str]:
        """The search page lists none, since any search is legal."""
        return [] if self.hits is None else [f"click[{label}]" for label in self._labels()]

    def read_action(self, text: str) -> str | None:
        if self.hits is None and "[" not in text:  # The `direct` style shows no rules, so plain words are a search.
            text = f"search[{text}]"
        if not (found := _ACTION.fullmatch(text.strip().strip("_"))):
            return None
        verb, argument = found[1].lower(), " ".join(found[2].split())
        if self.hits is None:
            return f"search[{argument}]" if verb == "search" and argument and "]" not in argument else None
        label = read_choice(argument, self._labels()) if verb == "click" else None
        return label and f"click[{label}]"

    def step(self, action: str) -> None:
        self.actions.append(action)
        argument = action.partition("[")[2][:-1]
        if self.hits is None:
            self._show_results(self.shop.search(argument), 0)
        elif argument == _BACK:
            self._show_results(None, 0)
        elif self.item:
            self._click_on_item(self.item, argument)
        elif argument in (_PREVIOUS, _NEXT):
            self.page += 1 if argument == _NEXT else -1
        else:
            self.item = next(product for product in self._listed() if product.asin.lower() == argument)

    def score(self, seat: int) -> float:
        return 10.0 * (self.grade == 1)

    def recap(self, seat: int) -> str:
        return f"Wish: {self.goal.text}\nI did: {'; '.join(self.actions) or 'nothing'}\n{self.fact(seat)}"

    def fact(self, seat: int) -> str:
        if self.grade is None or not self.item:
            return "I bought nothing."
        return f"I bought {self.item.title}, {'and won' if self.grade == 1 else 'which did not meet the wish'}."

    def _show_results(self, hits: Sequence[Product] | None, page: int) -> None:
        self.hits, self.page, self.text = hits, page, ""
        self.item, self.chosen = None, {}

    def _click_on_item(self, item: Product, label: str) -> None:
        from mage_pipeline.envs.games.webshop.search import grade

        if label == _PREVIOUS and not self.text:
            self._show_results(self.hits, self.page)
        elif label in (_PREVIOUS, *_TEXTS):
            self.text = "" if label == _PREVIOUS else label
        elif label == _BUY:
            self.grade = grade(self.goal, item, self.chosen)
        else:
            # Two options can share a value. A second click then sets the second.
            names = [name for name, values in item.options.items() if label in values]
            self.chosen[next((name for name in names if self.chosen.get(name) != label), names[0])] = label

    def _listed(self) -> Sequence[Product]:
        return (self.hits or [])[self.page * _PER_PAGE :][:_PER_PAGE]

    def _navigation(self) -> list[str]:
        more = not self.item and len(self.hits or []) > (self.page + 1) * _PER_PAGE
        offered = {_BACK: True, _PREVIOUS: self.item or self.page, _NEXT: more}
        return [button for button in offered if offered[button]]

    def _labels(self) -> list[str]:
        if not self.item:
            return [*self._navigation(), *(product.asin.lower() for product in self._listed())]
        options = [value for values in self.item.options.values() for value in values]
        return list(dict.fromkeys([*self._navigation(), *([] if self.text else [*options, *_TEXTS, _BUY])]))

    def _files(self) -> list[Path]:
        options = self.options
        files = [
            Path(options.data, name).expanduser() for name in (options.items, options.instructions) if options.data
        ]
        for file in files:
            if not file.is_file():
                raise InputError(
                    f"env.options.data: there is no {file}. Get it with `setup.sh -d small` of "
                    "github.com/princeton-nlp/WebShop. Without this key, a generated catalogue is used."
                )
        return files


def _bracketed(labels: Sequence[str]) -> str:
    return " ".join(f"[{label}]" for label in labels)
