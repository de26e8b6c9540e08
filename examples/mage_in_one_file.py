"""MAGE from the game to `backward()`, in plain torch. Run it with `python examples/mage_in_one_file.py`.

A prize lies behind one of six doors. In an episode, the agent either opens a door, or asks where the prize is, which
pays nothing. A trial is two episodes with the same prize. Between them the agent writes a note, and that note is all
that it knows in the second.

The weights never change within a trial, so the agent can only get better by what it finds out and writes down. That is
the inner loop. The outer loop trains the weights to do this well. A short warm-up teaches true notes, as a pretrained
model could write them. From rewards alone, the agent then learns to give up its first episode, to ask, and to act on
its note. Learning to learn in this way is meta-reinforcement learning.
"""

import random
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import torch
from torch import Tensor, nn

WARMUP_STEPS, ITERATIONS = 40, 150
GROUPS, GROUP_SIZE = 32, 8  # The trials of a group have the same prize, so that their rewards can be compared.
EPISODES = 2
GAMMA_STEP, GAMMA_EPISODE = 0.95, 0.9  # The discounts within an episode, and from one to the next.
EPOCHS, LEARNING_RATE = 2, 0.002
CLIP, DUAL_CLIP = 0.2, 3.0
ENTROPY, PULL = 0.001, 0.05


# The game


DOORS = ["B", "C", "D", "E", "F", "G"]
ACTIONS = [*DOORS, "ask"]
NOTES = [f"{word}-{door}" for word in ("behind", "not") for door in DOORS]


class Doors:
    """One episode. It has one move, and the rest of this file also serves games with many."""

    def __init__(self, prize: str) -> None:
        self.prize, self.is_over = prize, False

    def observe(self) -> list[str]:
        return []  # The doors all look alike.

    def step(self, action: str) -> float:
        self.action, self.is_over = action, True
        return float(action == self.prize)

    def recap(self) -> list[str]:
        """What the agent saw of the episode."""
        if self.action == "ask":
            return ["asked", self.prize]
        return ["won" if self.action == self.prize else "lost", self.action]

    def fact(self) -> str:
        """The true note on the episode. Only the warm-up uses it."""
        return f"behind-{self.prize}" if self.action in ("ask", self.prize) else f"not-{self.action}"


# The policy


WORDS = ["<pad>", "play", "reflect", "asked", "won", "lost", *ACTIONS, *NOTES]
TOKENS = {word: token for token, word in enumerate(WORDS)}


class Policy(nn.Module):
    """A very small language model. It reads a prompt, and replies with one word: an action or a note."""

    def __init__(self, width: int = 64, context: int = 8) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(len(WORDS), width), nn.Embedding(context, width)
        self.layer = nn.TransformerEncoderLayer(width, 4, 2 * width, dropout=0.0, batch_first=True)
        self.head = nn.Linear(width, len(WORDS))
        self.temperature = 1.0

    def forward(self, prompts: Sequence[list[str]], choices: list[str]) -> Tensor:
        """The log-probability of each choice after each prompt, as [prompt, choice]."""
        length = max(map(len, prompts))
        tokens = torch.tensor([[0] * (length - len(prompt)) + [TOKENS[word] for word in prompt] for prompt in prompts])
        # Places count back from the prompt's end, so padding at its start changes nothing.
        inputs = self.words(tokens) + self.places(torch.arange(length).flip(0))
        states = self.layer(inputs, src_key_padding_mask=tokens == 0)
        logits: Tensor = self.head(states[:, -1])[:, [TOKENS[word] for word in choices]]
        return (logits / self.temperature).log_softmax(1)


# The inner loop: play, reflect, and play again


CHOICES = {"play": ACTIONS, "reflect": NOTES}


@dataclass
class Step:
    """One reply of the policy."""

    phase: str  # "play" for an action, and "reflect" for a note.
    episode: int  # A note belongs to the episode that it comes before.
    prompt: list[str]
    reply: str
    logprob: float
    anchor: str = "<reflect>"  # Steps with the same anchor were taken in the same state of the game.
    reward: float = 0.0
    score: float = 0.0
    step_return: float = 0.0
    advantage: float = 0.0


@dataclass
class Trial:
    """Several episodes against one hidden setting: here a prize, and in a game for two, an opponent."""

    group: int
    prize: str
    notes: list[str] = field(default_factory=list)
    recap: list[str] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)


def sample_trials() -> list[Trial]:
    prizes = random.choices(DOORS, k=GROUPS)
    return [Trial(group, prize) for group, prize in enumerate(prizes) for _ in range(GROUP_SIZE)]


@torch.no_grad()
def ask(policy: Policy, phase: str, episode: int, contexts: list[list[str]]) -> list[Step]:
    """Sample a reply to each context, in one batch."""
    prompts = [[*context, phase] for context in contexts]
    logprobs = policy(prompts, CHOICES[phase])
    drawn = torch.multinomial(logprobs.exp(), 1)
    return [
        Step(phase, episode, prompt, CHOICES[phase][choice], logprob)
        for prompt, [choice], [logprob] in zip(prompts, drawn.tolist(), logprobs.gather(1, drawn).tolist(), strict=True)
    ]


def play_episode(policy: Policy, trials: list[Trial], episode: int) -> None:
    games = [(trial, Doors(trial.prize)) for trial in trials]
    while live := [(trial, game) for trial, game in games if not game.is_over]:
        steps = ask(policy, "play", episode, [trial.notes + game.observe() for trial, game in live])
        for (trial, game), step in zip(live, steps, strict=True):
            step.anchor = " ".join(game.observe())
            step.reward = game.step(step.reply)
            trial.steps.append(step)
    for trial, game in games:
        trial.recap = game.recap()
        trial.rewards.append(sum(step.reward for step in trial.steps if step.episode == episode))


def write_notes(policy: Policy, trials: list[Trial], episode: int) -> None:
    steps = ask(policy, "reflect", episode, [trial.notes + trial.recap for trial in trials])
    for trial, step in zip(trials, steps, strict=True):
        trial.notes.append(step.reply)
        trial.steps.append(step)


def play_trials(policy: Policy, trials: list[Trial]) -> None:
    for episode in range(EPISODES):
        if episode > 0:
            write_notes(policy, trials, episode)
        play_episode(policy, trials, episode)


# Credit: which replies were better than their peers?


def discount(trial: Trial) -> None:
    """Give each step its episode's score, and its return.

    An episode scores by how much it beat the one before. The return flows back from episode to episode and through the
    notes. That is how a question that pays nothing is credited with the prize that it leads to.
    """
    scores = [now - before for now, before in zip(trial.rewards, [0.0, *trial.rewards], strict=False)]
    future, later_episode = 0.0, None
    for step in reversed(trial.steps):
        if step.phase == "play":
            step.score = scores[step.episode]
            ends_episode = step.episode != later_episode  # The last action is paid the episode's score.
            future = step.score + GAMMA_EPISODE * future if ends_episode else GAMMA_STEP * future
            later_episode = step.episode
        step.step_return = future


def centred(values: list[float], keys: Sequence[Hashable]) -> list[float]:
    """Each value, less the mean of all those with its key. That mean is the baseline, so there is no critic."""
    peers = defaultdict(list)
    for value, key in zip(values, keys, strict=True):
        peers[key].append(value)
    means = {key: fmean(own) for key, own in peers.items()}
    return [value - means[key] for value, key in zip(values, keys, strict=True)]


def assign_credit(trials: list[Trial]) -> None:
    """An advantage compares a step's score with its group's, and its return with that of the group at its anchor."""
    for trial in trials:
        discount(trial)
    steps = [step for trial in trials for step in trial.steps]
    groups = [trial.group for trial in trials for _ in trial.steps]
    anchors = [(trial.group, step.anchor) for trial in trials for step in trial.steps]
    by_episode = centred([step.score for step in steps], groups)
    by_step = centred([step.step_return for step in steps], anchors)
    for step, episode_advantage, step_advantage in zip(steps, by_episode, by_step, strict=True):
        step.advantage = episode_advantage + step_advantage


# The outer loop: make those replies likelier


def losses(logprobs: Tensor, steps: list[Step]) -> Tensor:
    """The loss of each step, from the policy's present log-probabilities of its choices."""
    drawn = torch.tensor([[CHOICES[step.phase].index(step.reply)] for step in steps])
    old_logprobs = torch.tensor([step.logprob for step in steps])
    advantages = torch.tensor([step.advantage for step in steps])

    # PPO's clip stops a reply's probability from moving far within one batch. The dual clip bounds a bad reply's loss.
    ratio = (logprobs.gather(1, drawn)[:, 0] - old_logprobs).exp()
    clipped = torch.maximum(-advantages * ratio, -advantages * ratio.clamp(1 - CLIP, 1 + CLIP))
    policy_loss = torch.where(advantages < 0, torch.minimum(clipped, -advantages * DUAL_CLIP), clipped)

    # Asking looks useless until the agent can use the answer. Until then, these two keep every action in play.
    entropy = -(logprobs.exp() * logprobs).sum(1)
    pull = -logprobs.mean(1)
    return policy_loss - ENTROPY * entropy + PULL * pull


def update(policy: Policy, optimizer: torch.optim.Optimizer, trials: list[Trial]) -> None:
    by_phase = {phase: [step for trial in trials for step in trial.steps if step.phase == phase] for phase in CHOICES}
    for _ in range(EPOCHS):
        by_step = [
            losses(policy([step.prompt for step in steps], CHOICES[phase]), steps) for phase, steps in by_phase.items()
        ]
        optimizer.zero_grad()
        torch.cat(by_step).mean().backward()
        nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()


def warm_up(policy: Policy, optimizer: torch.optim.Optimizer) -> None:
    """Imitate the true notes on episodes of random play."""
    for _ in range(WARMUP_STEPS):
        games = [Doors(prize) for prize in random.choices(DOORS, k=64)]
        for game in games:
            game.step(random.choice(ACTIONS))
        logprobs = policy([[*game.recap(), "reflect"] for game in games], NOTES)
        optimizer.zero_grad()
        nn.functional.nll_loss(logprobs, torch.tensor([NOTES.index(game.fact()) for game in games])).backward()
        optimizer.step()


def train(seed: int = 0) -> Policy:
    random.seed(seed)
    torch.manual_seed(seed)
    policy = Policy()
    optimizer = torch.optim.AdamW(policy.parameters(), LEARNING_RATE)
    warm_up(policy, optimizer)
    for iteration in range(1, ITERATIONS + 1):
        trials = sample_trials()
        play_trials(policy, trials)
        assign_credit(trials)
        update(policy, optimizer, trials)
        if iteration % 10 == 0:
            rewards = (fmean(trial.rewards[episode] for trial in trials) for episode in range(EPISODES))
            print(f"Iteration {iteration:3}  reward by episode", *(f"{reward:.2f}" for reward in rewards))
    policy.temperature = 0.1  # Training has to explore. From here on, the agent does what it thinks best.
    return policy


if __name__ == "__main__":
    trials = [Trial(0, prize) for prize in DOORS]
    play_trials(train(), trials)
    for trial in trials:
        print(f"The prize is behind {trial.prize}:", ", ".join(step.reply for step in trial.steps))
