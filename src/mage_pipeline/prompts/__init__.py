"""What a model is shown. Here are the templates: the built-in ones in this folder, or a user's own."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple
from uuid import uuid4

import jinja2
import jinja2.meta
from jinja2 import nodes
from jinja2.sandbox import SandboxedEnvironment

from mage_pipeline.envs import Environment
from mage_pipeline.envs.tools import Call
from mage_pipeline.errors import InputError, suggest
from mage_pipeline.storage.files import digest_of, read_text

_JINJA = SandboxedEnvironment(undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True)
_GAME_TEXTS = ("rules", "title", "lists_actions", "action_opener", "note_opener", "note_fields")
_GAP = uuid4().hex


Phase = Literal["play", "reflect"]


class PastEpisode(NamedTuple):
    """What is remembered of one earlier episode. A part that the kind of memory leaves out is empty."""

    episode: int
    recap: str
    note: str


class Situation(NamedTuple):
    """What a template is told, besides the game's fixed texts."""

    episode: int
    memory: tuple[PastEpisode, ...] = ()
    observation: str = ""
    actions: tuple[str, ...] = ()
    retry: bool = False
    recap: str = ""
    form: str = ""
    cases: tuple[str, ...] = ()
    tools: tuple[str, ...] = ()
    """The schemas of the game's tools, as JSON."""
    calls: tuple[Call, ...] = ()
    """Those that were made in this turn, with their results."""
    may_call: bool = False


@dataclass(frozen=True)
class Template:
    path: Path
    source: str
    texts: Mapping[str, Any]
    """The game's fixed texts, such as its rules."""
    compiled: jinja2.Template

    @property
    def digest(self) -> str:
        return digest_template(self.source)

    def render(self, situation: Situation) -> str:
        """From turn to turn, often only the observation changes. The text around it is then rendered once."""
        if situation.observation and self._only_shows_observation:
            return self._recall(situation._replace(observation=_GAP)).replace(_GAP, situation.observation).rstrip()
        return self._recall(situation).rstrip()

    @cached_property
    def _only_shows_observation(self) -> bool:
        return _only_shows(_JINJA.parse(self.source), "observation")

    @cached_property
    def _recall(self) -> Callable[[Situation], str]:
        return lru_cache(maxsize=4096)(self._render)

    def _render(self, situation: Situation) -> str:
        try:
            return self.compiled.render(situation._asdict())
        except (jinja2.TemplateError, TypeError, ArithmeticError) as error:
            raise InputError(f"the prompt {self.path} failed: {error}") from None


def _only_shows(node: nodes.Node, name: str) -> bool:
    """Whether that variable is at most printed as it is, or tested for being empty."""
    if isinstance(node, nodes.Template | nodes.If | nodes.For | nodes.Output):
        plain = [] if isinstance(node, nodes.For) else [nodes.Name(name, "load")]
        return all(child in plain or _only_shows(child, name) for child in node.iter_child_nodes())
    return isinstance(node, nodes.Expr | nodes.Assign) and all(
        part.name != name for part in (node, *node.find_all(nodes.Name)) if isinstance(part, nodes.Name)
    )


def digest_template(source: str) -> str:
    """A digest of a template that ignores comments, and spaces within tags."""
    tokens = [(kind, text) for _, kind, text in _JINJA.lex(source) if not kind.startswith(("comment", "whitespace"))]
    return digest_of("".join(text if kind == "data" else f"\0{text.strip()}\0" for kind, text in tokens))


def load_template(own: str | None, built_in: str, game: type[Environment]) -> Template:
    path = Path(own) if own else Path(__file__).with_name(f"{built_in}.j2")
    return compile_template(read_text(path), path, {name: getattr(game, name) for name in _GAME_TEXTS})


def compile_template(source: str, path: Path, texts: Mapping[str, Any]) -> Template:
    """Compile a template and try it once. `path` is only for error messages."""
    known = [*Situation._fields, *texts]
    try:
        compiled = _JINJA.from_string(source, globals=dict(texts))
    except jinja2.TemplateSyntaxError as error:
        raise InputError(f"{path}, line {error.lineno}: {error.message}") from None
    if name := min(jinja2.meta.find_undeclared_variables(_JINJA.parse(source)) - {*known}, default=None):
        raise InputError(f"{path} uses the unknown variable '{name}'. {suggest(name, known)}")
    template = Template(path, source, texts, compiled)
    # A trial run finds most other slips before a model loads.
    if not template.render(Situation(1, (PastEpisode(0, "recap", "note"),), "seen", ("action",), False, "recap")):
        raise InputError(f"{path} gives an empty prompt.")
    return template
