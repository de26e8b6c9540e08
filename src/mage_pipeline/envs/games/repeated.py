"""What the games of many rounds share. In a round, both players choose at once."""

from abc import abstractmethod

from mage_pipeline.envs.base import Environment


class RepeatedGame(Environment):
    """Seat 0 is asked first, and its choice stays hidden until seat 1 has answered."""

    action_opener = ""

    def begin(self, rounds: int) -> None:
        self.rounds, self.played, self.mover = rounds, 0, 0

    @abstractmethod
    def play_round(self, first: str, second: str) -> None: ...

    def to_move(self) -> int | None:
        return self.mover if self.played < self.rounds else None

    def step(self, action: str) -> None:
        if self.mover == 0:
            self._hidden = action
        else:
            self.played += 1
            self.play_round(self._hidden, action)
        self.mover = 1 - self.mover

    def anchor(self, seat: int) -> str:
        """The round alone, since the histories of a group's trials soon all differ."""
        return str(self.played)
