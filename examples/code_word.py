"""A game with a tool: find a hidden word, with a word list that can be searched."""

from random import Random

from mage_pipeline.config import OpponentConfig
from mage_pipeline.envs import Puzzle, tool

WORDS = ("bake", "bark", "barn", "cake", "card", "care", "cart", "dare", "dark", "dart", "lake", "lane", "lark", "mare")


class CodeWord(Puzzle):
    title = "Code word."
    rules = "Guess a hidden word of four letters. After each guess you see the letters that are in the right place."
    lists_actions = False
    max_turns, can_run_out = 3, True
    max_tool_calls = 2
    train_pool = (OpponentConfig(name="words", kind="random"),)

    @tool
    def find_words(self, pattern: str) -> list[str]:
        """List the words that may be hidden and that fit a pattern, in which a dot is any letter: ca.e"""
        if len(pattern) != 4:
            raise ValueError("a pattern has four characters.")
        return [
            word for word in WORDS if all(shown in (".", letter) for shown, letter in zip(pattern, word, strict=True))
        ]

    def reset(self, seed: int) -> None:
        self.word, self.guesses = Random(seed).choice(WORDS), list[str]()

    def to_move(self) -> int | None:
        return None if self.word in self.guesses else 0

    def observe(self, seat: int) -> str:
        return " ".join(f"{guess} gave {self._hits(guess)}," for guess in self.guesses).removesuffix(",")

    def legal_actions(self) -> tuple[str, ...]:
        return WORDS

    def step(self, action: str) -> None:
        self.guesses.append(action)

    def score(self, seat: int) -> float:
        return 1 / len(self.guesses) if self.word in self.guesses else 0.0

    def recap(self, seat: int) -> str:
        return self.observe(seat)

    def _hits(self, guess: str) -> str:
        return "".join(own if own == hidden else "." for own, hidden in zip(guess, self.word, strict=True))
