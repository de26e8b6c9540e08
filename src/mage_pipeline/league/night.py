"""One night of the league: who plays, what is missing, and what follows from the results."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from itertools import combinations, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mage_pipeline.config import Settings
from mage_pipeline.envs.probe import probe
from mage_pipeline.errors import InputError
from mage_pipeline.evaluation.intervals import Estimate, Span, mean_of, span_of, span_of_difference, weighted_sum
from mage_pipeline.evaluation.results import Values
from mage_pipeline.experiment import GameSetup
from mage_pipeline.league import entrants
from mage_pipeline.league.entrants import Entrant
from mage_pipeline.league.ledger import Ledger, Verdict
from mage_pipeline.league.matches import LEAGUE_GAMES, LeagueGame, digest_rules
from mage_pipeline.league.ratings import ROUNDING, Ratings, judge
from mage_pipeline.storage.files import FORMAT, digest_of, read_record, remove, write_json


class Pairing(NamedTuple):
    first: Entrant
    second: Entrant
    file: Path

    def is_played(self, timeout: float) -> bool:
        """Whether the match is stored, and did not lose deals under a shorter time limit."""
        limit = self.file.with_suffix(".json")
        return self.file.exists() and not (limit.exists() and read_record(limit)["timeout"] < timeout)

    def store(self, games: Sequence[LeagueGame], settings: Settings) -> None:
        LEAGUE_GAMES.write(self.file, games)
        if len({game.deal for game in games}) < settings.league.trials:
            write_json(self.file.with_suffix(".json"), {"format": FORMAT, "timeout": settings.env.timeout})
        else:
            remove(self.file.with_suffix(".json"))


class Night:
    def __init__(self, setup: GameSetup, ledger: Ledger) -> None:
        self.setup, self.ledger, self.rules = setup, ledger, digest_rules(setup)
        if played := probe([(setup.game, setup.pool("train"))]):
            self.rules = digest_of(self.rules, played)
        self._seats = setup.game.seats
        entrants.admit(ledger)
        regulars, self.checkpoints = entrants.regulars(setup), entrants.checkpoints(ledger)
        self.anchor, self.entrants = regulars[0], {entrant.id: entrant for entrant in (*regulars, *self.checkpoints)}
        self.champion = ledger.champion_id()
        if self.champion and self.champion not in self.entrants:
            raise InputError(
                f"the champion's folder {ledger.entrants / self.champion} is gone. Restore it: dvc checkout."
            )
        in_role = [entrant for entrant in self.checkpoints if {*entrant.seats} & {*self._seats}]
        older = in_role[setup.settings.league.max_checkpoints :]
        finals = {
            entrant.run: entrant.id
            for entrant in sorted(self.checkpoints, key=lambda entrant: entrant.iteration)
            if entrant.run
        }
        unjudged = {*finals.values()} - {verdict.challenger for verdict in ledger.verdicts()}
        self._overdue = {entrant.id for entrant in older} & unjudged
        """The last checkpoints of runs that newer ones have passed. Each gets its challenge before it retires."""
        idle = (entrant.id for entrant in self.checkpoints if entrant in older or entrant not in in_role)
        self.retired = {*idle} - {self.champion, *self._overdue}
        self.broken: dict[str, str] = {}
        """What went wrong tonight, by the entrant's id."""

    def missing(self) -> Iterator[Pairing]:
        """Yields the pairings to play one by one, so that an entrant that breaks is spared its other matches."""
        for pairing in self._pairings():
            pair = {pairing.first.id, pairing.second.id}
            played = pairing.is_played(self.setup.settings.env.timeout)
            if not (played or pair & {*self.retired, *self.broken} or pair <= self._overdue):
                yield pairing

    def conclude(self) -> dict[str, Any]:
        """Rate everyone, judge the challengers, and write the table."""
        rewards = {
            (first.id, second.id): _last_rewards(file) for first, second, file in self._pairings() if file.exists()
        }
        stated = self.setup.settings.env.reward_range or ()
        spans = {pair: span_of([*both.flat, *stated]) for pair, both in rewards.items()}
        ratings = self._rate(rewards, spans)
        self._judge_challengers(ratings)
        if self.champion and self.champion not in self.broken:
            self.ledger.copy_champion(self.ledger.entrants / self.champion)
        rows = [self._row(entrant, ratings) for entrant in self.entrants.values()]
        table = {
            "format": FORMAT,
            "game": self.ledger.game,
            "trials": self.setup.settings.league.trials,
            "anchor": self.anchor.name,
            "champion": self.champion and self.entrants[self.champion].name,
            "regression": self._regression(ratings),
            "entrants": sorted(rows, key=lambda row: (row["rating"] is None, -(row["rating"] or 0), row["name"])),
            "payoffs": [
                self._payoff(player, opponent, reward, spans[first, second])
                for (first, second), (own, other) in rewards.items()
                for player, opponent, reward in ((first, second, own), (second, first, other[:, ::-1]))
            ],
            "verdicts": [self._with_names(verdict) for verdict in self.ledger.verdicts()],
        }
        write_json(self.ledger.table, table)
        return table

    def _rate(self, rewards: Mapping[tuple[str, str], Values], spans: Mapping[tuple[str, str], Span]) -> Ratings:
        """A rating is what an entrant earns from the same field as the others, whatever its opponents earn."""
        if len(self._seats) == 1:
            return Ratings({pair: _by_deal(own, spans[pair]) for pair, (own, _) in rewards.items()}, self.anchor.id)
        gaps = {pair: _by_deal(own - other, span_of_difference(spans[pair])) for pair, (own, other) in rewards.items()}
        margins = {pair: weighted_sum([(0.5, difference)]) for pair, difference in gaps.items()}
        totals = {round(total, 9) for both in rewards.values() for total in both.sum(0).flat}
        shared = {pair: _by_deal(both.mean(0), spans[pair]) for pair, both in rewards.items() if len(totals) > 1}
        return Ratings(margins, self.anchor.id, shared)

    def _pairings(self) -> Iterator[Pairing]:
        ids = sorted(self.entrants)
        opponents = [entrant for entrant in ids if self.entrants[entrant].opponent]
        pairs = product(sorted({*ids} - {*opponents}), opponents) if opponents else combinations(ids, 2)
        for first, second in pairs:
            yield Pairing(self.entrants[first], self.entrants[second], self.ledger.match(self.rules, first, second))

    def _judge_challengers(self, ratings: Ratings) -> None:
        """Give each new checkpoint its one verdict. Trying again every night would promote an equal in the end."""
        incumbent = self.champion or self.anchor.id
        judged = {verdict.challenger for verdict in self.ledger.verdicts() if verdict.rules == self.rules}
        excused = {*judged, *self.retired, *self.broken, incumbent}
        challengers = [
            entrant.id for entrant in self.checkpoints if entrant.id in ratings and entrant.id not in excused
        ]
        if challengers and incumbent in ratings:
            leads, winner = judge(ratings, incumbent, challengers)
            today = datetime.now(UTC).date().isoformat()
            self.ledger.add_verdicts(
                Verdict(today, self.rules, challenger, incumbent, *lead, challenger == winner)
                for challenger, lead in leads.items()
            )
            self.champion = winner or self.champion

    def _regression(self, ratings: Ratings) -> dict[str, Any] | None:
        """The newest checkpoint, if it is certainly worse than the champion."""
        if not (self.champion and self.champion in ratings and self.checkpoints[0].id in ratings):
            return None
        lead = ratings.lead(self.checkpoints[0].id, self.champion).interval()
        return {"name": self.checkpoints[0].name, **lead.named("lead")} if lead.high < -ROUNDING else None

    def _row(self, entrant: Entrant, ratings: Ratings) -> dict[str, Any]:
        rating = ratings.of(entrant.id).named("rating") if entrant.id in ratings and not entrant.opponent else {}
        return {
            "id": entrant.id,
            "name": entrant.name,
            "kind": entrant.kind,
            "opponent": bool(entrant.opponent),
            "retired": entrant.id in self.retired,
            "broken": self.broken.get(entrant.id),
            **dict.fromkeys(("rating", "rating_low", "rating_high")),
            **rating,
        }

    def _payoff(self, player: str, opponent: str, rewards: Values, span: Span) -> dict[str, Any]:
        seats = [1 - self._seats[0]] if self.entrants[player].opponent else self._seats
        by_seat = dict(zip(seats, rewards.mean(0).tolist(), strict=True))
        return {
            "player": self.entrants[player].name,
            "opponent": self.entrants[opponent].name,
            **_by_deal(rewards, span).interval().named("reward"),
            "deals": len(rewards),
            "by_seat": [by_seat.get(seat) for seat in (0, 1)],
        }

    def _with_names(self, verdict: Verdict) -> dict[str, Any]:
        ids = {"challenger": verdict.challenger, "incumbent": verdict.incumbent}
        return verdict._asdict() | {
            role: self.entrants[entrant].name for role, entrant in ids.items() if entrant in self.entrants
        }


def _by_deal(values: Values, span: Span) -> Estimate:
    """The mean of [deal, seat] values. The two seats of a deal share its cards, so they are averaged first."""
    return mean_of(values.mean(1)).hedged(values.size, span)


def _last_rewards(file: Path) -> Values:
    """A match's rewards in the last episode, which MAGE trains for, as [entrant, deal, the first entrant's seat]."""
    games = LEAGUE_GAMES.read(file)
    last = max(game.episode for game in games)
    ordered = sorted((game for game in games if game.episode == last), key=lambda game: (game.deal, game.seat))
    return np.array([(game.reward, game.other_reward) for game in ordered]).T.reshape(
        2, -1, len({game.seat for game in games})
    )
