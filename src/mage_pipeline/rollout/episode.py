"""One episode of every trial, between the agent and the opponents of its pool."""

from collections.abc import Mapping

from mage_pipeline.experiment import Experiment
from mage_pipeline.rollout.chat_player import seat_opponent
from mage_pipeline.rollout.match import Match, Seat, play_out
from mage_pipeline.rollout.players import Player
from mage_pipeline.rollout.trial import Trial, Trials
from mage_pipeline.tables import Episode, Step


def play_episode(
    experiment: Experiment, agent: Player, trials: Trials, snapshots: Mapping[str, Player] | None = None
) -> tuple[list[Episode], list[Step]]:
    """The next episode of each trial that goes on, and the steps of the agent if it is a model.

    A trial that fails gives neither, and is marked in `trials`. What snapshots saw is recorded there too.
    """
    settings = experiment.settings.trial
    ongoing = trials.ongoing(settings)
    names = dict.fromkeys(trial.matchup.opponent for trial in ongoing if not trial.rival)
    opponents = {name: seat_opponent(experiment, name, experiment.opponents[name]) for name in names}
    opponents |= snapshots or {}

    def start(trial: Trial) -> Match:
        matchup = trial.matchup
        own = Seat(agent, matchup.policy_seed, trial.memory(settings))
        # The opponent draws from the world's seed, which the whole group shares.
        other = Seat(
            opponents[matchup.opponent], matchup.world_seed, trial.rival.memory(settings) if trial.rival else ()
        )
        return Match(experiment, trial, own, other)

    # Opponents go first, so that the agent's turns in both seats make one batch.
    matches = play_out(map(start, ongoing), [*opponents.values(), agent], trials, experiment.settings.env)
    rivals = {trial.matchup: trial.rival.matchup for trial in ongoing if trial.rival}
    trials.record(
        [match.episode(rivals[match.matchup]) for match in matches if match.matchup in rivals], of_rivals=True
    )
    episodes = [match.episode(match.matchup) for match in matches]
    return episodes, [step for match in matches for step in match.steps(match.matchup)]
