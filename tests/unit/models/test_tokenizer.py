import string
from random import Random

import pytest
import tokenizers
import transformers
from support import BACKEND, make_setup
from tokenizers.models import BPE

from mage_pipeline.errors import InputError
from mage_pipeline.models import tiny
from mage_pipeline.models.tokenizer import Tokenizer
from mage_pipeline.prompts.styles import Direct, Prompt, Reasoning


def sentencepiece(**options):
    pieces = ["<unk>", "<s>", "</s>", "\u2581", *string.printable.replace(" ", ""), "\u2581r", "ck"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    return transformers.LlamaTokenizer(vocab=vocabulary, merges=[("\u2581", "r"), ("c", "k")], **options)


@pytest.mark.parametrize(
    "backend", [BACKEND, sentencepiece(), sentencepiece(legacy=True)], ids=["bytes", "new", "legacy"]
)
def test_a_reply_continues_its_prompt_space_for_space(backend):
    tokenizer, opener = Tokenizer(backend), "Note: they like to play"
    for text in (" rock .", "\nOutcome:", "Outcome:", "s a lot."):
        prompt = tokenizer.plain_prompt(opener)[1]
        assert backend.decode([*prompt, *tokenizer.encode(text)], skip_special_tokens=True) == opener + text
        assert tokenizer.decode(tokenizer.encode(text)) == text
    for style in (Direct(make_setup().spec, tokenizer), Reasoning(make_setup().spec, tokenizer)):
        written = style.write("reflect", Prompt(opener), f"{opener} rock.")
        assert style.read("reflect", opener, tokenizer.decode(written)) == f"{opener} rock."


def merging_across_words():
    vocabulary = {piece: index for index, piece in enumerate([*"rck .\na", "k ", "k r", "k r.", " r", "ck"])}
    merges = [("k", " "), ("k ", "r"), ("k r", "."), (" ", "r"), ("c", "k")]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(BPE(vocabulary, merges)))


@pytest.mark.parametrize("backend", [BACKEND, sentencepiece(), sentencepiece(legacy=True), merging_across_words()])
def test_an_earlier_prompt_changes_no_token(backend):
    tokenizer, rng, prompt = Tokenizer(backend), Random(0), ("", ())
    for _ in range(500):
        text = prompt[0][: max(0, len(prompt[0]) - rng.randint(0, 9))]
        text += "".join(rng.choices([" rock", " r", "ck", "k", " ", ".", "\n"], k=3))
        prompt = tokenizer.plain_prompt(text, prompt)
        assert list(prompt[1]) == backend.encode(text)


def chat_prompt(template):
    backend = tiny.build_tokenizer()
    backend.chat_template = template
    return Tokenizer(backend).chat_prompt("Your move.", False)[0]


def test_a_chat_template_is_told_the_same_date_on_any_day():
    assert chat_prompt("{{ strftime_now('%d %b %Y') }} {{ messages[0].content }}") == "01 Jan 2025 Your move."
    assert chat_prompt("\n{{ strftime_now('%B %-d, %Y') + messages[0].content }}") == "\nJanuary 1, 2025Your move."


def test_a_template_that_takes_only_parts_still_shows_the_message():
    parts = "{% for part in messages[0].content %}{% if part.type == 'text' %}[{{ part.text }}]{% endif %}{% endfor %}"
    assert chat_prompt(parts) == "[Your move.]"
    with pytest.raises(InputError, match="does not show a user's message"):
        chat_prompt("Hello.")
