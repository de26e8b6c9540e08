"""With an engine that streams, no trial waits for another, and the order of arrival changes nothing."""

from concurrent.futures import Future
from queue import SimpleQueue
from random import Random

import pytest
from support import ROOT, alone, engine_player, make_setup, play

from mage_pipeline.core import rollout
from mage_pipeline.core.rollout import play_episode
from mage_pipeline.engines import Completion, Engine, Sampling
from mage_pipeline.engines.futures import pending
from mage_pipeline.errors import MageError
from mage_pipeline.experiment.trials import against_pool, training_matchups

SETUP = make_setup(
    env={"name": f"{ROOT}/benchmarks/dilemma.py:Dilemma", "options": {"rounds": 4}},
    trial={"memory": "history", "episodes": 2},
)


class Batching(Engine):
    def __init__(self):
        self.batches = []

    def generate(self, requests, sampling):
        self.batches.append([request.seed for request in requests])
        chosen = (request.choices[request.seed % 2] for request in requests)
        return [Completion(tokens, (-1.0,) * len(tokens), "choice") for tokens in chosen]


class Streaming(Batching):
    """It answers one request each time that the scheduler has nothing else to do: the one that `pick` names."""

    streams = True

    def __init__(self, pick, monkeypatch):
        super().__init__()
        self.open, self.lengths, engine = [], [], self

        class Arrivals(SimpleQueue):
            def get(self):
                future, request = engine.open.pop(pick(len(engine.open)))
                engine.answer(future, request)
                return super().get()

        monkeypatch.setattr(rollout, "SimpleQueue", Arrivals)

    def submit(self, requests, sampling):
        self.open += (added := [(Future(), request) for request in requests])
        return [pending(future) for future, _ in added]

    def answer(self, future, request):
        self.lengths.append(len(request.prompt))
        future.set_result(self.generate([request], Sampling())[0])

    def reset(self):
        self.open.clear()


def player(engine):
    return engine_player(SETUP, engine)


def test_a_trial_plays_on_while_the_others_wait_for_their_first_reply(monkeypatch):
    play(SETUP, player(engine := Streaming(lambda _: -1, monkeypatch)))
    assert engine.lengths[0] < engine.lengths[1] < engine.lengths[2] < engine.lengths[3] > engine.lengths[4]


@pytest.mark.parametrize("seed", range(3))
def test_any_order_of_arrival_gives_the_rows_of_lock_step(seed, monkeypatch):
    expected = play(SETUP, player(Batching())).steps
    assert play(SETUP, player(Streaming(Random(seed).randrange, monkeypatch))).steps == expected


def test_an_engine_that_batches_gets_the_same_batches_however_its_opponents_replies_arrive(monkeypatch):
    def batches(opponent):
        matchups = training_matchups(alone(SETUP), 1)
        others = dict.fromkeys((matchup.opponent for matchup in matchups), opponent)
        play_episode(against_pool(SETUP, player(engine := Batching()), matchups, others), 0)
        return engine.batches

    assert batches(player(Batching())) == batches(player(Streaming(Random(0).randrange, monkeypatch)))


def test_a_failed_request_stops_the_episode_and_drops_the_others(monkeypatch):
    engine = Streaming(lambda _: 0, monkeypatch)
    engine.answer = lambda future, _: future.set_exception(MageError("It is down."))
    with pytest.raises(MageError, match="It is down"):
        play(SETUP, player(engine))
    assert engine.open == []
