"""The sections of params.yaml. `make docs` writes the tables of docs/params.md from them."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializerFunctionWrapHandler,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_serializer,
)

from mage_pipeline.config.forms import read_fields
from mage_pipeline.config.validation import (
    Cron,
    LibraryOptions,
    Name,
    Options,
    Probability,
    Seconds,
    Section,
    TimeZone,
    Url,
    Variable,
    parse,
    respell,
    switch_or,
)

SCRATCH, SCRATCH_SIZES = "scratch", {"layers": 2, "width": 64, "vocabulary": 1024}
BUILT_IN_MODELS = ("tiny-llama", "tiny-qwen3", SCRATCH)

ALL, SNAPSHOT = "all", "snapshot-"
"""Two names that no opponent may take: that of all together, and how those of the agent's earlier selves begin."""
Hyperparameters = dict[str, Any]
"""What sets one learner of a population apart: some of `TUNED`, and the text of its own `prompts` by phase."""
TUNED = {"temperature": "rollout", "entropy": "train", "learning_rate": "train"}
"""The keys that population-based training may change, each with its section."""
MemoryKind = Literal["reflection", "history", "both", "none"]
WITH_NOTES = ("reflection", "both")
"""The kinds of memory in which the agent writes notes."""


class ModelConfig(Section):
    name: Name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A Hugging Face name or a folder, with safetensors weights; `tiny-llama` or `tiny-qwen3`, two-layer models
    with fixed random weights; or `scratch`, which is [built for the game](own-game.md#a-model-from-scratch)."""
    revision: Name | None = None
    """A branch, tag or commit; by default the newest. DVC keeps the commit that it first found."""
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """`auto` picks an NVIDIA GPU if there is one, and stops if CUDA does not start on it. `mps` is for
    [Apple silicon](scale.md#apple-silicon)."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` picks `bfloat16` on a GPU that has it."""
    layers: int | None = Field(None, gt=0, le=64)
    """The layers of a `scratch` model. By default 2."""
    width: int | None = Field(None, gt=0, le=4096, multiple_of=32)
    """The hidden size of a `scratch` model, in multiples of 32. By default 64."""
    vocabulary: int | None = Field(None, ge=300, le=65536)
    """The most tokens that a `scratch` model learns from the game's text. By default 1024."""


class LoraConfig(Section):
    rank: int = Field(16, gt=0, le=1024)
    """The rank of each layer's adapter."""
    alpha: PositiveInt = 32
    """An adapter's output is scaled by `alpha / rank`."""
    modules: tuple[Name, ...] | None = Field(None, min_length=1)
    """The text layers that get an adapter. By default `q_proj`, `v_proj`, `o_proj` and `down_proj`, or what the
    model's family has in their place, without a mixture's experts."""


class EnvConfig(Section):
    run_wide: ClassVar = {"timeout", "max_failure_rate"}
    """The keys that all the games of a run share."""

    name: Name = "rps"
    """A [game](environments.md) of ours or of a library, an entry point, `path/to/file.py:Class` or `module:Class`."""
    options: Options = Field(default_factory=dict)
    """Options that the game defines. `mage-pipeline envs NAME` lists them."""
    max_turns: PositiveInt | None = None
    """Replies per seat and episode, invalid ones included. By default the game's, if it sets a
    [limit](own-game.md#turns)."""
    reward_scale: PositiveFloat | None = None
    """Multiplies rewards in training, never in reports. It matters only without `credit.divide_by_std: batch`, and
    where several games are averaged. By default, the game's."""
    reward_range: tuple[float, float] | None = None
    """Rewards that [intervals](evaluation.md#intervals) allow for, even if none was seen. By default, the game's."""
    timeout: Seconds = 60
    """Seconds that a game or scripted player may take for one move."""
    max_failure_rate: float = Field(0.25, ge=0, lt=1)
    """The share of trials that may [fail](own-game.md#when-it-fails) before the run stops."""


class TrialConfig(Section):
    episodes: PositiveInt = 3
    """Games in a row against one opponent."""
    redeal: bool | None = None
    """False replays the same start in every episode. By default true, except in games for one."""
    stop_on_success: bool = False
    """End a trial at its first success, as the paper does."""
    memory: MemoryKind = "history"
    """What later episodes are shown: the agent's notes (`reflection`), the game's records (`history`), both or none."""
    max_memories: PositiveInt | None = None
    """How many of the newest episodes are remembered. By default all, or one where forms are the only memory."""
    seats: tuple[NonNegativeInt, ...] | None = Field(None, min_length=1)
    """The seats that the agent plays, counted from 0. By default the game's, which is usually all."""

    @property
    def reflects(self) -> bool:
        return self.memory in WITH_NOTES


class OpponentConfig(Section):
    name: Name
    kind: Name | None = None
    options: Options = Field(default_factory=dict)
    weight: NonNegativeFloat = 1.0
    apart: bool = False
    """Results also give the mean of these opponents, and that of the others, beside `all`."""


class FrozenModel(Section):
    """The options of a player that is a model, and no script."""

    limits: ClassVar[set[str]]
    """The options that change none of the model's replies."""

    @property
    def identity(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude=self.limits, exclude_none=True)


class AgentConfig(FrozenModel):
    """A player of kind `agent`: a checkpoint, with the prompts and the memory that it was trained with."""

    limits: ClassVar = {"checkpoint"}

    checkpoint: Name
    temperature: PositiveFloat = 0.7
    digest: Name | None = None
    """It is filled in as the file is read, and tells the agent from others wherever it lies."""


class Personas(Section):
    one_of: tuple[str, ...] = Field(min_length=1)


class ChatConfig(FrozenModel):
    """A player of kind `chat`: a frozen model behind an OpenAI-compatible endpoint."""

    limits: ClassVar = {"api_key_env", "requests_per_minute", "token_budget", "concurrency", "timeout", "patience"}

    url: Url
    model: Name
    persona: str | Personas = ""
    memory: MemoryKind | None = None
    temperature: NonNegativeFloat = 0.7
    max_tokens: PositiveInt = 1024
    body: LibraryOptions = Field(default_factory=dict)
    api_key_env: Variable | None = None
    requests_per_minute: PositiveFloat | None = None
    token_budget: PositiveInt | None = None
    concurrency: int = Field(8, gt=0, le=4096)
    timeout: Seconds = 300
    patience: NonNegativeFloat = 300

    @property
    def personas(self) -> tuple[str, ...]:
        return (self.persona,) if isinstance(self.persona, str) else self.persona.one_of


class PopulationConfig(Section):
    train: tuple[OpponentConfig, ...] | None = None
    """The opponents to train against. By default, the game's."""
    validation: tuple[OpponentConfig, ...] | None = None
    """The opponents of [validation](pipeline.md#the-best-checkpoint). By default, the game's. If there are none, the
    training pool stands in."""
    heldout: tuple[OpponentConfig, ...] | None = None
    """Opponents that are [never met in training](evaluation.md#what-counts-as-held-out). By default, the game's."""
    guests: tuple[OpponentConfig, ...] = ()
    """Players for the [league](league.md), and for `eval --agent`."""

    def pool(self, split: str) -> tuple[OpponentConfig, ...]:
        return getattr(self, split) or ()


class GameConfig(Section):
    """One of several games. It has the keys of `env` and `trial` in which games differ, and its own `population`."""

    name: Name | None = None
    options: Options = Field(default_factory=dict)
    max_turns: PositiveInt | None = None
    reward_scale: PositiveFloat | None = None
    reward_range: tuple[float, float] | None = None
    seats: tuple[NonNegativeInt, ...] | None = Field(None, min_length=1)
    redeal: bool | None = None
    stop_on_success: bool | None = None
    population: PopulationConfig = PopulationConfig()
    weight: PositiveFloat = 1.0
    heldout: bool = False


class PromptsConfig(Section):
    play: Name | None = None
    """The path of a Jinja template for actions. By default, the style's own."""
    reflect: Name | None = None
    """The path of a Jinja template for notes. By default, the style's own."""


class SamplingConfig(Section):
    focus: NonNegativeFloat = 0.0
    """How much more weight hard opponents get."""
    decay: Probability = 0.9
    """The decay of the moving average of reward that tells how hard an opponent is."""
    mix_groups: bool = False
    """Draw an opponent for each trial, and not for each group: an ablation."""


class SnapshotsConfig(Section):
    every: NonNegativeInt = 0
    """Iterations between snapshots. 0 takes none."""
    keep: PositiveInt = 4
    """How many of the newest snapshots stay in the pool."""
    share: float = Field(0.25, gt=0, lt=1)
    """The share of training groups that all snapshots get together."""

    def is_due(self, iteration: int) -> bool:
        return self.every > 0 and iteration % self.every == 0


class MemberConfig(Section):
    """What sets one learner apart from the run's own settings."""

    temperature: PositiveFloat | None = None
    entropy: NonNegativeFloat | None = None
    learning_rate: NonNegativeFloat | None = None
    prompts: PromptsConfig = PromptsConfig()


class LearnersConfig(Section):
    members: tuple[MemberConfig, ...] = Field((MemberConfig(),), min_length=1, max_length=256)
    """The learners of a population. Each may set `temperature`, `entropy`, `learning_rate` and `prompts`."""
    select_every: PositiveInt = 10
    """Iterations between selections."""
    trials: PositiveInt = 128
    """Validation trials that each learner plays at a selection, unless `validation.trials` is set."""
    replace: float = Field(0.25, ge=0, le=0.5)
    """The share of learners that a selection replaces, rounded up and at most half."""
    perturb: float = Field(1.25, ge=1)
    """The factor by which a copied learner's settings are multiplied or divided."""


class BankConfig(Section):
    kind: Literal["cases", "amem"] = "cases"
    """`amem` keeps [linked notes](populations.md#a-mem) in place of cases."""
    size: NonNegativeInt = 0
    """How many of the newest distinct cases or notes are kept."""
    shown: PositiveInt = 4
    """How many of the nearest a prompt shows."""
    embedder: Name = "sentence-transformers/all-MiniLM-L6-v2"
    """For `amem`: a Hugging Face name or a folder, of a sentence model that takes the mean of its tokens."""


class RolloutConfig(Section):
    engine: Literal["auto", "transformers", "vllm", "server"] = "auto"
    """The [engine](scale.md#engines) that samples replies."""
    groups: PositiveInt = 64
    """Groups of trials in an iteration."""
    group_size: int = Field(4, ge=2)
    """Trials per group."""
    style: Literal["direct", "reasoning"] = "direct"
    """Whether [a reply](method.md#two-reply-styles) is one legal action, or free text with a tag."""
    thinking: bool = True
    """Passed to the chat template as `enable_thinking`, in `reasoning`."""
    temperature: PositiveFloat = 1.0
    """The sampling temperature in training."""
    max_prompt_tokens: PositiveInt = 4096
    """The longest prompt. The model's context may lower this limit."""
    max_reply_tokens: PositiveInt | None = None
    """The longest free reply. By default 16 in `direct`, and 1024 in `reasoning`."""
    max_note_chars: PositiveInt = 2000
    """A longer note is cut before it is remembered."""
    note_form: bool | Literal["words"] | dict[str, tuple[str, ...] | None] = False
    """Write notes as a [form](populations.md#notes-and-memory): a review if true, three `words`, or these labels with
    their choices. By default `words` for a built-in model that is taught no notes."""
    pack_tokens: PositiveInt | None = None
    """Distinct tokens in one pass of the `transformers` engine. Its default is that of `train.pack_tokens`."""
    cache_tokens: PositiveInt | None = None
    """Distinct tokens in the KV cache of the `transformers` engine, with room for the replies. By default as many as
    768 MB hold, or 40% of a GPU's free memory, from 16,384 up to a million."""

    @field_validator("note_form", mode="wrap")
    @classmethod
    def _read_form(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        if isinstance(value, Mapping):
            return read_fields(value)
        try:
            return validate(respell(str(value), ["words"]))
        except ValidationError:
            raise ValueError(f"should be true, false, words, or labels with choices, not {value!r:.80}.") from None

    @property
    def reply_limit(self) -> int:
        return self.max_reply_tokens or (16 if self.style == "direct" else 1024)


class VllmConfig(Section):
    gpu_memory: float = Field(0.8, gt=0, le=1)
    """In process: the share of the GPU that vLLM takes while it is awake."""
    options: LibraryOptions = Field(default_factory=dict)
    """In process: more arguments for `vllm.LLM`, such as `tensor_parallel_size`."""
    urls: tuple[Url, ...] = ()
    """The addresses of vLLM servers, such as `http://127.0.0.1:8000`."""
    api_key_env: Variable = "VLLM_API_KEY"
    """The environment variable with the servers' key, if they need one."""
    concurrency: int = Field(128, gt=0, le=4096)
    """Requests in flight, for each server."""
    timeout: Seconds = 1800
    """Seconds to wait for one answer."""
    patience: NonNegativeFloat = 600
    """Seconds to retry through an outage."""

    @field_validator("options")
    @classmethod
    def _check_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        if fixed := {"model", "logprobs_mode", "generation_config", "enable_lora"} & {*options}:
            raise ValueError(f"{min(fixed)} cannot be changed, since training depends on it.")
        return options


class RayConfig(Section):
    address: Name | None = None
    """`local`, `auto` or `host:port` turns [Ray](scale.md#ray) on."""
    workers: PositiveInt | None = None
    """How many workers sample. By default one for each GPU, or up to 8 on CPUs."""
    cpus: PositiveInt = 1
    """CPUs for each worker."""
    gpus: NonNegativeInt | None = None
    """GPUs for each worker. By default 1, if the cluster has any."""


class CreditConfig(Section):
    reward: Literal["differential", "cumulative", "single", "final"] = "final"
    """What an episode is paid: its gain over the one before, its own reward with or without those of later episodes,
    or the last one's reward."""
    early_weight: Probability = 0.3
    """In `final`, what the episodes before the last count for. It rises from 0 in the middle third of the horizon."""
    baseline: Literal["turn", "paper", "episode_anchor", "matched", "opponent_running", "global"] = "turn"
    """Which [steps](method.md#credit) a step is compared with."""
    gamma_step: Probability = 1.0
    """The discount from one action to the next."""
    gamma_episode: Probability = 1.0
    """The discount from one episode to the next. The higher it is, the more probing pays."""
    step_weight: NonNegativeFloat = 1.0
    """The weight of a step's return in its advantage, beside its episode's score."""
    divide_by_std: Annotated[bool | Literal["batch"], switch_or("batch")] = "batch"
    """`batch` divides a game's advantages by their deviation, so that the size of rewards does not matter. True
    divides each part of an advantage by the deviation of its baseline's steps, plus 1e-6."""
    running_decay: Probability = 0.9
    """The decay per iteration of the `opponent_running` baseline."""
    note_information: NonNegativeFloat = 0.0
    """The pay for a note that [tells one episode from another](method.md#credit), which gets notes started. It falls
    to 0 in the middle third of the horizon. By default 1 for a built-in model's forms, and after `random` facts."""
    invalid_penalty: NonNegativeFloat = 0.5
    """The cost of a reply that gives no action or note. With `divide_by_std: batch`, penalties are in deviations."""
    length_penalty: NonNegativeFloat = 0.0
    """The cost of a reply of `length_limit` tokens. It falls to 0 at half that length."""
    length_limit: PositiveInt | None = None
    """The reply length that gets the whole `length_penalty`. By default, `rollout.max_reply_tokens`."""
    function: Name | None = None
    """Your own credit rule, as `file.py:name` or `module:name`."""


class WarmupConfig(Section):
    facts: Annotated[bool | Literal["random"], switch_or("random")] = True
    """Teach the game's true notes, if the agent writes notes. `random` teaches their form, with any fact in it."""
    teacher: Name | None = None
    """The player whose actions are taught: an opponent, guest or kind, or `best_response`."""
    played_by: Literal["teacher", "student", "random"] = "teacher"
    """Whose actions are played while the teacher's are taught. With no teacher, play is random."""
    thoughts: bool = False
    """In `reasoning`, teach a [short thought](method.md#learning-by-example) where the teacher gives none."""
    demonstrations: Name | None = None
    """A JSON Lines file of [trials to imitate](method.md#learning-by-example)."""
    steps: NonNegativeInt | None = None
    """Steps of imitation before RL. By default 100 with a teacher or demonstrations. Otherwise there are only those
    that a model needs to [learn the format](method.md#learning-by-example), and 0 turns these off too."""
    trials: PositiveInt = 16
    """New trials for each step, and as many demonstrations."""
    minibatches: int = Field(1, gt=0, le=1000)
    """Optimiser steps that share a step's trials among them."""
    replays: int = Field(0, ge=0, le=1000)
    """More optimiser steps for each of those, on minibatches drawn from the last 16 steps."""
    learning_rate: PositiveFloat = 4e-4
    """AdamW's learning rate in the warm-up."""
    decay: bool = False
    """Lower the learning rate in a straight line towards 0."""


class TrainConfig(Section):
    method: Literal["auto", "lora", "full"] = "auto"
    """`full` tunes all the weights. `auto` is `full` for a `scratch` model, and `lora` for any other."""
    init_adapter: Name | None = None
    """The folder of a LoRA adapter to start from."""
    resume_from: Name | None = None
    """A checkpoint to [continue](pipeline.md#starting-over-or-continuing), whatever made it."""
    horizon: NonNegativeInt = 60
    """The iterations over which the [schedules](method.md#the-recipe) run. With 0, nothing changes during a run."""
    iterations: NonNegativeInt = 60
    """Rounds of playing and updating. By default, the horizon. Raise it to continue a run."""
    max_idle_iterations: PositiveInt = 5
    """The run stops after so many in a row that [teach nothing](pipeline.md#faults)."""
    learning_rate: NonNegativeFloat = 4e-4
    """AdamW's learning rate. It falls to a tenth over the last 30% of the horizon. 0 freezes the weights."""
    weight_decay: NonNegativeFloat = 0.01
    """AdamW's weight decay."""
    max_grad_norm: PositiveFloat = 1.0
    """A longer gradient is scaled down to this norm."""
    clip: float = Field(0.2, gt=0, lt=1)
    """PPO's clip: a token stops learning once its probability has moved by this share in one iteration."""
    dual_clip: float = Field(3.0, gt=1)
    """A token with a negative advantage stops learning once it has become so many times as likely."""
    importance_cap: float = Field(2.0, ge=1)
    """The most that a token is weighted up, where the sampler found it less likely than the learner."""
    entropy_target: tuple[Probability, Probability] | None = (0.85, 0.1)
    """The entropy of the last episode's actions at the start and at the horizon, as shares of the most that it can
    be. A bonus and a pull tune themselves to keep it on the line between them, or above. Null gives neither."""
    entropy: NonNegativeFloat = 0.0
    """A fixed bonus on the entropy of a move: of the whole action in a choice, and of each token in a free reply."""
    note_entropy: NonNegativeFloat = 0.0
    """A fixed bonus on the entropy of note tokens."""
    pull: NonNegativeFloat = 0.0
    """A fixed pull towards uniform play among whole actions. It undoes a collapse."""
    kl: NonNegativeFloat = 0.0
    """The penalty for straying from the base model."""
    loss_term: Name | None = None
    """[A term of your own](method.md#your-own-loss-term) that is added to the loss, as `file.py:name` or
    `module:name`."""
    epochs: int = Field(1, gt=0, le=1000)
    """Passes over an iteration's steps."""
    minibatches: int = Field(4, gt=0, le=1000)
    """Optimiser steps in each pass. They share its steps among them, trial by trial in a random order."""
    minibatch_steps: PositiveInt | None = None
    """A fixed size for those minibatches, in place of their number."""
    pack_tokens: PositiveInt | None = None
    """Distinct tokens per pass. It sets the memory in use, not the gradient. By default 8192 on a GPU. Otherwise 768,
    or 4096 for a model whose layers times its width are at most 2048."""
    gradient_checkpointing: bool | None = None
    """Saves memory by computing each layer twice. By default, on a GPU."""
    processes: int = Field(1, gt=0, le=64)
    """Processes that share an update, one for each GPU."""
    strategy: Literal["ddp", "fsdp"] = "ddp"
    """`ddp` gives each process the whole model, and `fsdp` shards it."""
    overlap: bool | None = None
    """[Sample the next iteration during the update](scale.md#sampling-during-the-update), one step behind. That is
    faster, and may learn worse. By default it is off."""
    checkpoint_every: PositiveInt = 1
    """Iterations between the [checkpoints](scale.md#checkpoints) that are kept. A kill loses those since the last."""
    keep_checkpoints: PositiveInt = 3
    """How many of the newest checkpoints are kept for resuming."""
    publish: Literal["last", "best"] = "last"
    """Which checkpoint is the result: the last, or [the best in validation](pipeline.md#the-best-checkpoint)."""


class ValidationConfig(Section):
    every: NonNegativeInt = 0
    """Iterations between [validations](pipeline.md#the-best-checkpoint). With 0, only a population validates, at its
    selections."""
    trials: PositiveInt | None = None
    """Trials in a validation, shared among its opponents by weight. By default `learners.trials`, which is 128."""


class EvaluateConfig(Section):
    trials: int = Field(128, ge=2)
    """Trials against each opponent, in alternating seats."""
    episodes: PositiveInt | None = None
    """Episodes in an evaluation trial. By default, `trial.episodes`."""
    temperature: PositiveFloat = 0.7
    """The sampling temperature in evaluation, validation and the league."""
    top_p: float = Field(0.8, gt=0, le=1)
    """Sample among the likeliest tokens that together have this probability."""
    top_k: NonNegativeInt = 20
    """Sample among so many of the likeliest tokens. 0 means all."""
    seed: NonNegativeInt = 0
    """The seed of evaluation. It is separate from `seed`, so that all runs meet the same trials."""


class LeagueConfig(Section):
    folder: Name = "league"
    """Holds a [ledger](league.md#the-ledger) for each game, whatever the output folder."""
    publish_every: NonNegativeInt = 20
    """Iterations between the checkpoints that enter. 0 enters none."""
    max_checkpoints: PositiveInt = 8
    """How many of the newest checkpoints play, besides the champion."""
    players: tuple[Name, ...] | None = None
    """Names of opponents, guests or kinds. By default, the training pool and the guests."""
    anchor: Name = "random"
    """The player whose rating is 0."""
    trials: int = Field(128, ge=8)
    """Trials for each pair of entrants, in each seat."""
    cron: Cron = "0 2 * * *"
    """When `mage-pipeline serve` plays the league."""
    timezone: TimeZone = "UTC"
    """The time zone of `cron`."""
    push: bool = False
    """Push the ledger with DVC after each night."""
    remote: Name | None = None
    """The DVC remote to push to. By default, DVC's default one."""


class TrackingConfig(Section):
    experiment: Name = "mage"
    """The name of the MLflow experiment."""


class Settings(Section):
    seed: NonNegativeInt = 0
    """The seed of all random draws in training."""
    model: ModelConfig = ModelConfig()
    lora: LoraConfig = LoraConfig()
    env: EnvConfig = EnvConfig()
    trial: TrialConfig = TrialConfig()
    population: PopulationConfig = PopulationConfig()
    games: Annotated[dict[str, GameConfig], BeforeValidator(lambda games: games or {})] = Field(default_factory=dict)
    """[Several games](populations.md#several-games) by label, in place of `env` and `population`."""
    sampling: SamplingConfig = SamplingConfig()
    snapshots: SnapshotsConfig = SnapshotsConfig()
    learners: LearnersConfig = LearnersConfig()
    bank: BankConfig = BankConfig()
    prompts: PromptsConfig = PromptsConfig()
    rollout: RolloutConfig = RolloutConfig()
    vllm: VllmConfig = VllmConfig()
    ray: RayConfig = RayConfig()
    credit: CreditConfig = CreditConfig()
    warmup: WarmupConfig = WarmupConfig()
    train: TrainConfig = TrainConfig()
    validation: ValidationConfig = ValidationConfig()
    evaluate: EvaluateConfig = EvaluateConfig()
    league: LeagueConfig = LeagueConfig()
    tracking: TrackingConfig = TrackingConfig()

    @model_serializer(mode="wrap")
    def _without_unused(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A run has either `games` or one `env` and `population`, and the other's defaults would mislead."""
        data: dict[str, Any] = serialize(self)
        data.pop("population" if self.games else "games", None)
        if self.games and "env" in data:
            data["env"] = {key: value for key, value in data["env"].items() if key in EnvConfig.run_wide}
        return data

    @property
    def evaluation_episodes(self) -> int:
        return self.evaluate.episodes or self.trial.episodes

    @property
    def teaches_facts(self) -> bool:
        return bool(self.warmup.facts) and self.trial.reflects and self.trial.episodes > 1

    @property
    def warmup_steps(self) -> int:
        """There are none if there is nothing to teach."""
        warmup = self.warmup
        if warmup.teacher or warmup.demonstrations:
            return 100 if warmup.steps is None else warmup.steps
        return (warmup.steps or 0) if self.teaches_facts else 0

    @property
    def teaches_format(self) -> bool:
        """Whether a model that cannot write a valid move is shown some. Frozen weights stay as they are."""
        return self.train.learning_rate > 0 and self.warmup.steps != 0 and not self.is_taught_moves

    @property
    def is_taught_moves(self) -> bool:
        """Whether the agent has learned moves from someone before RL."""
        return bool(self.warmup.teacher or self.warmup.demonstrations or self.train.init_adapter)

    @property
    def validates(self) -> bool:
        return self.validation.every > 0 or len(self.learners.members) > 1

    @property
    def validation_trials(self) -> int:
        return self.validation.trials or self.learners.trials

    def selects_at(self, iteration: int) -> bool:
        return len(self.learners.members) > 1 and iteration % self.learners.select_every == 0

    def validates_at(self, iteration: int) -> bool:
        return self.selects_at(iteration) or (self.validation.every > 0 and iteration % self.validation.every == 0)

    @property
    def warms_up(self) -> bool:
        return self.warmup_steps > 0

    def with_hyperparameters(self, hyperparameters: Hyperparameters) -> Self:
        """These settings as one learner of a population has them."""
        sections: dict[str, dict[str, Any]] = {}
        for name in hyperparameters.keys() & TUNED.keys():
            sections.setdefault(TUNED[name], {})[name] = hyperparameters[name]
        return self.changed(**sections) if sections else self

    def changed(self, **sections: Mapping[str, Any]) -> Self:
        """A validated copy with some keys of some sections replaced."""
        data = self.model_dump(exclude_unset=True)
        return parse(type(self), data | {name: data.get(name, {}) | dict(keys) for name, keys in sections.items()})
