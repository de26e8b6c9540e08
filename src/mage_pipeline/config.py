"""The models of params.yaml. docs/params.md explains each key."""

from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar, get_args
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails, PydanticCustomError

from mage_pipeline.errors import InputError, suggest


def _check_url(url: str) -> str:
    """URLs are stored and logged, so they may hold no secret. For that reason, no message repeats one."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("should look like http://host:8000/v1.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValueError("should hold no password or query. Name the key's environment variable in api_key_env.")
    return url.rstrip("/")


def _check_variable(name: str) -> str:
    if not (name.isidentifier() and name.isupper()):
        raise ValueError("should be the name of an environment variable, in capitals, and not the key itself.")
    return name


def _check_cron(cron: str) -> str:
    try:
        CronSim(cron, datetime.now())
    except CronSimError as error:
        raise ValueError(f"should be a cron line such as '0 2 * * *': {str(error).lower()}.") from None
    return cron


def _check_timezone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError(f"'{name}' is not a time zone. Write one such as Europe/Berlin or UTC.") from None
    return name


Url = Annotated[str, AfterValidator(_check_url)]
Variable = Annotated[str, AfterValidator(_check_variable)]
Probability = Annotated[float, Field(ge=0, le=1)]
Name = Annotated[str, Field(min_length=1)]
Options = Annotated[dict[str, Any], BeforeValidator(lambda options: {} if options is None else options)]


class Section(BaseModel):
    """A block of settings: frozen, and strict about its keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any) -> Any:
        if data is None:  # A heading with nothing under it.
            return {}
        for key in data if isinstance(data, Mapping) else ():
            if key not in cls.model_fields:
                context = {"key": str(key), "hint": suggest(key, cls.model_fields)}
                raise PydanticCustomError("unknown_key", "unknown key. {hint}", context)
        return data

    @field_validator("*", mode="before")
    @classmethod
    def _check_value(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and annotation in (int, float):
            raise ValueError(f"should be a number, not {str(value).lower()}.")
        choices = get_args(annotation)
        if not choices or not all(isinstance(choice, str) for choice in choices):
            return value
        for choice in choices:
            if choice.lower() == str(value).lower():
                return choice
        raise ValueError(f"'{value}' is not an option. {suggest(value, choices)}")


class ModelConfig(Section):
    name: Name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    revision: Name | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"


class LoraConfig(Section):
    rank: PositiveInt = 16
    alpha: PositiveInt = 32
    modules: tuple[Name, ...] = Field(("q_proj", "v_proj", "o_proj", "down_proj"), min_length=1)


class EnvConfig(Section):
    name: Name = "rps"
    options: Options = Field(default_factory=dict)
    max_turns: PositiveInt | None = None
    reward_scale: PositiveFloat | None = None
    timeout: PositiveFloat = 60
    max_failure_rate: float = Field(0.25, ge=0, lt=1)


class TrialConfig(Section):
    episodes: PositiveInt = 3
    redeal: bool | None = None
    stop_on_success: bool = False
    memory: Literal["reflection", "history", "both", "none"] = "reflection"
    max_memories: PositiveInt | None = None
    seats: tuple[NonNegativeInt, ...] | None = Field(None, min_length=1)

    @property
    def reflects(self) -> bool:
        return self.memory in ("reflection", "both")


class OpponentConfig(Section):
    name: Name
    kind: Name | None = None
    options: Options = Field(default_factory=dict)
    weight: NonNegativeFloat = 1.0
    apart: bool = False
    """Evaluated and reported, but left out of its split's `all`."""

    @property
    def counts(self) -> bool:
        return self.weight > 0 and not self.apart


class ChatConfig(Section):
    """The options of a player of kind `chat`: a frozen model behind an OpenAI-compatible endpoint."""

    limits: ClassVar = {"api_key_env", "requests_per_minute", "token_budget", "concurrency", "timeout", "patience"}
    """The options that change none of its replies."""

    url: Url
    model: Name
    persona: str = ""
    temperature: NonNegativeFloat = 0.7
    max_tokens: PositiveInt = 1024
    body: Options = Field(default_factory=dict)
    api_key_env: Variable | None = None
    requests_per_minute: PositiveFloat | None = None
    token_budget: PositiveInt | None = None
    concurrency: PositiveInt = 8
    timeout: PositiveFloat = 300
    patience: NonNegativeFloat = 300


class PopulationConfig(Section):
    train: tuple[OpponentConfig, ...] | None = None
    heldout: tuple[OpponentConfig, ...] | None = None
    guests: tuple[OpponentConfig, ...] = ()

    def pool(self, split: str) -> tuple[OpponentConfig, ...]:
        return getattr(self, split) or ()

    @property
    def set_apart(self) -> list[str]:
        """The opponents that do not count towards their split's `all`."""
        return [each.name for each in (*self.pool("train"), *self.pool("heldout")) if not each.counts]


class PromptsConfig(Section):
    play: Name | None = None
    reflect: Name | None = None


class SamplingConfig(Section):
    focus: NonNegativeFloat = 0.0
    decay: Probability = 0.9
    mix_groups: bool = False


class SnapshotsConfig(Section):
    every: NonNegativeInt = 0
    keep: PositiveInt = 4
    share: float = Field(0.25, gt=0, lt=1)


class MemberConfig(Section):
    """What sets one learner apart from the run's own settings."""

    temperature: PositiveFloat | None = None
    entropy: NonNegativeFloat | None = None
    learning_rate: NonNegativeFloat | None = None
    prompts: PromptsConfig = PromptsConfig()


class LearnersConfig(Section):
    members: tuple[MemberConfig, ...] = Field((MemberConfig(),), min_length=1)
    select_every: PositiveInt = 10
    trials: PositiveInt = 128
    replace: float = Field(0.25, ge=0, le=0.5)
    perturb: float = Field(1.25, ge=1)


class BankConfig(Section):
    size: NonNegativeInt = 0
    shown: PositiveInt = 4


class RolloutConfig(Section):
    engine: Literal["auto", "transformers", "vllm", "server"] = "auto"
    groups: PositiveInt = 16
    group_size: int = Field(8, ge=2)
    style: Literal["direct", "reasoning"] = "direct"
    thinking: bool = True
    temperature: PositiveFloat = 1.0
    max_prompt_tokens: PositiveInt = 4096
    max_reply_tokens: PositiveInt | None = None
    max_note_chars: PositiveInt = 2000
    note_form: bool = False
    pack_tokens: PositiveInt = 1024
    cache_tokens: PositiveInt = 16384

    @property
    def reply_limit(self) -> int:
        return self.max_reply_tokens or (16 if self.style == "direct" else 1024)


class VllmConfig(Section):
    gpu_memory: float = Field(0.8, gt=0, le=1)
    options: Options = Field(default_factory=dict)
    urls: tuple[Url, ...] = ()
    api_key_env: Variable = "VLLM_API_KEY"
    concurrency: PositiveInt = 128
    timeout: PositiveFloat = 1800
    patience: NonNegativeFloat = 600

    @field_validator("options")
    @classmethod
    def _check_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        for name in sorted({"model", "logprobs_mode", "generation_config", "enable_lora"} & {*options}):
            raise ValueError(f"{name} cannot be changed, since training depends on it.")
        return options


class RayConfig(Section):
    address: Name | None = None
    workers: PositiveInt | None = None
    cpus: PositiveInt = 1
    gpus: NonNegativeInt | None = None


class CreditConfig(Section):
    reward: Literal["differential", "cumulative", "single", "final"] = "differential"
    baseline: Literal["paper", "episode_anchor", "matched", "opponent_running", "global"] = "paper"
    gamma_step: Probability = 0.95
    gamma_episode: Probability = 0.6
    step_weight: NonNegativeFloat = 1.0
    divide_by_std: bool = False
    running_decay: Probability = 0.9
    invalid_penalty: NonNegativeFloat = 0.5
    length_penalty: NonNegativeFloat = 0.0
    length_limit: PositiveInt | None = None
    function: Name | None = None


class WarmupConfig(Section):
    steps: NonNegativeInt = 0
    trials: PositiveInt = 16
    learning_rate: PositiveFloat = 4e-4


class TrainConfig(Section):
    method: Literal["lora", "full"] = "lora"
    init_adapter: Name | None = None
    iterations: NonNegativeInt = 40
    learning_rate: NonNegativeFloat = 3e-4
    weight_decay: NonNegativeFloat = 0.01
    max_grad_norm: PositiveFloat = 1.0
    clip: float = Field(0.2, gt=0, lt=1)
    dual_clip: float = Field(3.0, gt=1)
    importance_cap: float = Field(2.0, ge=1)
    entropy: NonNegativeFloat = 0.001
    note_entropy: NonNegativeFloat = 0.001
    pull: NonNegativeFloat = 0.0
    kl: NonNegativeFloat = 0.0
    epochs: PositiveInt = 1
    minibatch_steps: PositiveInt | None = None
    pack_tokens: PositiveInt = 512
    gradient_checkpointing: bool | None = None
    processes: PositiveInt = 1
    strategy: Literal["ddp", "fsdp"] = "ddp"
    keep_checkpoints: PositiveInt = 3


class EvaluateConfig(Section):
    trials: int = Field(128, ge=2)
    episodes: PositiveInt | None = None
    temperature: PositiveFloat = 0.7
    top_p: float = Field(0.8, gt=0, le=1)
    top_k: NonNegativeInt = 20
    seed: NonNegativeInt = 0


class LeagueConfig(Section):
    folder: Name = "league"
    publish_every: NonNegativeInt = 20
    max_checkpoints: PositiveInt = 8
    players: tuple[Name, ...] | None = None
    anchor: Name = "random"
    trials: int = Field(128, ge=8)
    cron: Annotated[str, AfterValidator(_check_cron)] = "0 2 * * *"
    timezone: Annotated[str, AfterValidator(_check_timezone)] = "UTC"
    push: bool = False
    remote: Name | None = None


class TrackingConfig(Section):
    experiment: Name = "mage"


class Settings(Section):
    seed: NonNegativeInt = 0
    model: ModelConfig = ModelConfig()
    lora: LoraConfig = LoraConfig()
    env: EnvConfig = EnvConfig()
    trial: TrialConfig = TrialConfig()
    population: PopulationConfig = PopulationConfig()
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
    evaluate: EvaluateConfig = EvaluateConfig()
    league: LeagueConfig = LeagueConfig()
    tracking: TrackingConfig = TrackingConfig()

    @property
    def evaluation_episodes(self) -> int:
        return self.evaluate.episodes or self.trial.episodes

    @property
    def warms_up(self) -> bool:
        """The warm-up teaches notes alone, so a run without notes skips it."""
        return self.warmup.steps > 0 and self.trial.reflects and self.trial.episodes > 1

    def changed(self, **sections: Mapping[str, Any]) -> Self:
        """A validated copy with some keys of some sections replaced."""
        data = self.model_dump()
        return parse(type(self), data | {name: data[name] | dict(keys) for name, keys in sections.items()})


SectionT = TypeVar("SectionT", bound=Section)


def parse(model: type[SectionT], data: Any, at: str = "") -> SectionT:
    """Validate `data`, found under the key `at`. An error names the first wrong key in full."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise InputError(_describe(error.errors()[0], at)) from None


def _describe(error: ErrorDetails, at: str) -> str:
    parts, message = [*error["loc"]], error["msg"].removeprefix("Value error, ")
    if error["type"] == "unknown_key":
        parts.append(error["ctx"]["key"])
    elif error["type"] == "missing":
        message = "this key is required."
    elif error["type"] != "value_error":
        wanted = {"model_type": "should hold keys and values", "tuple_type": "should be a list"}
        message = f"{wanted.get(error['type'], message.removeprefix('Input '))}, not {error['input']!r:.80}."
    key = at + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts)
    return f"{key.lstrip('.') or 'the file'}: {message}"
