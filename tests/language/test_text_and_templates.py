from datetime import datetime

import pytest
import tiny_decoder
import tokenizers
from tiny_decoder import BEGIN, END, write_settings, write_tokenizer
from tokenizers import decoders

import tilewright as tw
from tilewright.language.templates import ChatTemplate
from tilewright.language.text import Tokenizer, until

MESSAGES = [{"role": "user", "content": "<é>"}, {"role": "assistant", "content": "b"}]


def rendered(text, messages=MESSAGES):
    return ChatTemplate(text, {"eos_token": "$"}).render(messages)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("  {% for m in messages %}\n{{ m.role }}{% break %}\n  {% endfor %}\n", "user"),
        ("{{ messages[0] | tojson }}", '{"role": "user", "content": "<é>"}'),
        ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
        ("a{% generation %}{{ eos_token }}{% endgeneration %}b", "a$b"),
        ("{{ tools is none }} {{ add_generation_prompt }}{{ bos_token }}", "True True"),
        ("{{ strftime_now('%Y') }}", str(datetime.now().year)),
    ],
)
def test_templates_have_what_transformers_gives_them(text, expected):
    assert rendered(text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% if %}", "Expected an expression"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_template_that_fails(text, message):
    with pytest.raises(tw.Error, match=message):
        rendered(text)


def test_where_a_template_is_found(tmp_path):
    def prompt():
        return tiny_decoder.tokenizer().decode(Tokenizer(tmp_path).encode_chat(MESSAGES))

    write_tokenizer(tmp_path)
    with pytest.raises(tw.Error, match="no chat template"):
        prompt()
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    write_tokenizer(tmp_path, chat_template=named)
    assert prompt() == "plain"
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbf{{ 'a\r\nb' }}\r\n")
    assert prompt() == "a\nb"


def test_a_text_begins_with_one_special_token(tmp_path):
    write_tokenizer(tmp_path, chat_template=tiny_decoder.TEMPLATE)
    own = Tokenizer(tmp_path)
    for tokens in (own.encode_text("a"), own.encode_chat(MESSAGES)):
        assert tokens[0] == BEGIN and tokens.count(BEGIN) == 1


def test_older_folders_name_special_tokens_in_a_file_of_their_own(tmp_path):
    write_tokenizer(tmp_path, eos_token=None)
    write_settings(tmp_path / "special_tokens_map.json", eos_token={"content": "</s>"})
    assert Tokenizer(tmp_path).end_tokens == {END}


def test_pieces_are_whole_characters(tmp_path):
    write_tokenizer(tmp_path)
    own = Tokenizer(tmp_path)
    tokens = own.encode_text("é 日本<end>🙂🙂")
    assert list(own.pieces(tokens[:-1], is_continuation=True)) == list("é 日本🙂")


def test_sentencepiece_keeps_its_spaces_and_survives_stray_bytes(tmp_path):
    words = ["a", "▁b", "<0x41>", "<0xE2>"]
    model = tokenizers.models.BPE({word: n for n, word in enumerate(words)}, [])
    inner = tokenizers.Tokenizer(model)
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    inner.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    inner.save(str(tmp_path / "tokenizer.json"))
    own = Tokenizer(tmp_path)
    assert "".join(own.pieces([1, 1], is_continuation=True)) == " b b"
    assert "".join(own.pieces([1, 1], is_continuation=False)) == "b b"
    assert "".join(own.pieces([2, 3, 1, 1], is_continuation=True)) == "A\ufffd b b"


@pytest.mark.parametrize(
    ("pieces", "stops", "expected"),
    [
        ("a|bS|T|OPc|d", ["STOP"], "a|b"),
        ("aS|T|x|ST", ["STOP"], "a|STx|ST"),
        ("aa|ab|c", ["aab"], "a"),
        ("xyz", ["z", "y"], "x"),
        ("a|b", [], "a|b"),
    ],
)
def test_stop_strings_may_span_pieces(pieces, stops, expected):
    assert "|".join(until(pieces.split("|"), stops)) == expected
