"""The tiny decoder through `tw.LanguageModel` and the command, against ONNX Runtime."""

import io
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import huggingface_hub
import numpy as np
import onnx
import pytest
import tiny_decoder
from devices import opencl_options
from models import parsed
from tiny_decoder import BEGIN, CONTEXT, greedy, write_folder, write_settings, write_tokenizer

import tilewright as tw
from tilewright.language import store
from tilewright.language.context import Context

PROMPT = [5, 200, 17, 3]
TOKENIZER = tiny_decoder.tokenizer()


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("modèle [1]"))


@pytest.fixture
def folder(home):
    """A test may change the settings, which need no new compile."""
    for path in home.glob("*.json"):
        path.unlink()
    write_settings(home / "config.json", max_position_embeddings=CONTEXT)
    write_tokenizer(home, chat_template=tiny_decoder.TEMPLATE)
    return home


@pytest.fixture
def model(folder):
    return tw.LanguageModel(folder)


@pytest.fixture
def runs(monkeypatch):
    """How many tokens each run of a stream takes."""
    lengths, extend = [], Context.extend
    monkeypatch.setattr(Context, "extend", lambda c, t: lengths.append(len(t)) or extend(c, t))
    return lengths


@pytest.fixture
def builds(monkeypatch):
    paths, built = [], store._built
    monkeypatch.setattr(store, "_built", lambda o, path, w: paths.append(path) or built(o, path, w))
    return paths


def written(model, prompt=PROMPT, count=6, **options):
    return list(model.tokens(prompt, max_tokens=count, stop=[], **options))


def continued(text, count):
    tokens = greedy(TOKENIZER.encode(text).ids, count)
    assert tiny_decoder.END not in tokens
    return TOKENIZER.decode(tokens).rstrip("\ufffd")


def test_greedy_tokens_are_those_of_whole_passes(model):
    assert written(model, np.array(PROMPT), 40) == greedy(PROMPT, 40)
    assert written(model, [BEGIN]) == greedy([BEGIN], 6)
    assert written(model, count=0) == []


def test_a_seed_repeats_its_draws(model):
    first, again, other = (written(model, temperature=9, seed=seed) for seed in (0, 0, 1))
    assert first == again != other


def test_only_what_the_cache_lacks_is_run(model, runs):
    long = np.random.default_rng(0).integers(256, size=530).tolist()
    answer = greedy(long, 2)
    for prompt, lengths in [
        (long, [512, 18, 1]),
        (long, [1, 1]),
        ([*long, *answer, 7, 8], [3, 1]),
        ([*long[:100], BEGIN, 9], [2, 1]),
        (long[:50], [1, 1]),
        ([BEGIN, 1, 2], [3, 1]),
    ]:
        runs.clear()
        assert written(model, prompt, 2) == greedy(prompt, 2)
        assert runs == lengths


def test_a_text_that_its_reader_drops_leaves_its_cache(model, runs):
    first = list(islice(model.tokens(PROMPT, stop=[]), 2))
    assert first + written(model, PROMPT + first, 1) == greedy(PROMPT, 3)
    assert runs == [4, 1, 1]


def test_texts_that_are_written_at_once_stay_apart(model):
    prompts = [[*PROMPT, number] for number in range(4)]
    expected = [greedy(prompt, 20) for prompt in prompts]
    turns = zip(*(model.tokens(p, max_tokens=20, stop=[]) for p in prompts), strict=True)
    assert np.transpose(list(turns)).tolist() == expected
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda p: written(model, p, 20), prompts * 3)) == expected * 3


def test_an_interrupted_run_leaves_no_wrong_cache(model, monkeypatch):
    def interrupted(context, tokens):
        context._stream.run({"input_ids": np.array([tokens])})
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Context, "extend", interrupted)
        written(model)
    assert written(model) == greedy(PROMPT, 6)


@pytest.mark.parametrize("place", ["config", "generation_config", "genai_config", "tokenizer"])
def test_each_of_the_end_tokens_stops_it(folder, place):
    *before, end = greedy(PROMPT, 4)
    if place == "tokenizer":
        write_tokenizer(folder, eos_token=TOKENIZER.id_to_token(end))
    else:
        settings = {"eos_token_id": end if place == "config" else [BEGIN, end]}
        nested = {"model": settings | {"decoder": {"filename": "model.onnx"}}}
        write_settings(folder / f"{place}.json", **nested if "genai" in place else settings)
    model = tw.LanguageModel(folder)
    assert list(model.tokens(PROMPT)) == before
    assert list(model.tokens(PROMPT, stop=[before[1]])) == before[:1]
    assert written(model, count=4) == [*before, end]


def test_strings_go_through_the_template_unless_they_are_raw(model):
    answer = continued("user: Hé</s>assistant: ", 12)
    assert "".join(model.generate("Hé", max_tokens=12)) == answer
    assert "".join(model.generate([{"role": "user", "content": "Hé"}], max_tokens=12)) == answer
    assert "".join(model.generate("Hé", max_tokens=12, raw=True)) == continued("Hé", 12)


def test_a_stop_string_cuts_the_text(folder):
    write_tokenizer(folder)
    text = continued("Hé", 20)
    stop = text[5:8]
    assert "".join(tw.LanguageModel(folder).generate("Hé", stop=stop)) == text.partition(stop)[0]


def test_tokens_need_no_tokenizer(folder):
    (folder / "tokenizer.json").unlink()
    model = tw.LanguageModel(folder / "model.onnx", threads=1)
    assert list(model.tokens(PROMPT, max_tokens=3)) == greedy(PROMPT, 3)
    with pytest.raises(tw.Error, match=r"has no tokenizer\.json"):
        model.generate("a")


def test_the_end_of_the_context(model):
    with pytest.raises(tw.Error, match=f"has {CONTEXT} tokens.* context of {CONTEXT}"):
        model.tokens([1] * CONTEXT)
    prompt = [1] * (CONTEXT - 2)
    assert list(model.tokens(prompt, stop=[])) == greedy(prompt, 2)
    tokens = model.tokens(prompt, max_tokens=3, stop=[])
    assert list(islice(tokens, 2)) == greedy(prompt, 2)
    with pytest.raises(tw.Error, match="no room for another"):
        next(tokens)


@pytest.mark.parametrize(
    ("method", "prompt", "options", "message"),
    [
        ("tokens", [], {}, "prompt is empty"),
        ("tokens", [259], {}, "from 0 to 258, not 259"),
        ("tokens", [-1], {}, "not -1"),
        ("tokens", [[1]], {}, "flat list of token ids"),
        ("tokens", "text", {}, "flat list of token ids"),
        ("tokens", [1], {"stop": ["a"]}, "stop must be"),
        ("tokens", [1], {"max_tokens": -1}, "max_tokens must be"),
        ("tokens", [1], {"max_tokens": 1.5}, "max_tokens must be"),
        ("tokens", [1], {"temperature": float("nan")}, "temperature must be"),
        ("tokens", [1], {"top_k": 0}, "top_k must be"),
        ("generate", "a", {"top_p": 0}, "top_p must be"),
        ("generate", "a", {"repetition_penalty": "2"}, "repetition_penalty must be"),
        ("generate", "a", {"seed": -1}, "seed must be"),
        ("generate", "a", {"stop": [""]}, "empty string"),
        ("generate", "a", {"stop": 1.5}, "stop must be"),
        ("generate", "\udcff", {}, "no character"),
        ("generate", [], {}, "list of messages"),
        ("generate", ["a"], {}, "list of messages"),
        ("generate", None, {}, "list of messages"),
        ("generate", [{"role": "user"}], {}, "list of messages"),
        ("generate", [{"role": "user", "content": "a"}], {"raw": True}, "prompt is a string"),
    ],
)
def test_mistakes_are_raised_by_the_call(model, method, prompt, options, message):
    with pytest.raises(tw.Error, match=message):
        getattr(model, method)(prompt, **options)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "holds no .onnx file"),
        ({"a.onnx": "", "b.onnx": ""}, "several models: a.onnx, b.onnx"),
        ({"config.json": "{}", "pytorch_model.bin": ""}, "in a pickle"),
        ({"model.onnx": "", "config.json": '{"architectures": ["BertModel"]}'}, "is a BertModel"),
        ({"model.onnx": "", "config.json": '{"is_encoder_decoder": true}'}, "has an encoder"),
        ({"model.onnx": "", "config.json": "{"}, "is not JSON"),
        ({"model.onnx": "", "config.json": "[]"}, "no JSON object"),
        ({"model.onnx": "", "tokenizer.json": "{}"}, "tokenizer.json is damaged"),
        ({"onnx/model.onnx": ""}, "model.onnx is empty"),
    ],
)
def test_folders_that_hold_no_decoder(tmp_path, files, message):
    (tmp_path / "onnx").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    with pytest.raises(tw.Error, match=message):
        tw.LanguageModel(tmp_path)


@pytest.mark.parametrize(
    ("inputs", "output", "message"),
    [
        ("", "hidden", "has no output 'logits'"),
        ("", "logits", "no key/value cache"),
        (", int64[b,p] past, float[b,3] image", "logits", "also needs 'image'"),
        (", int64[b,p] past", "logits", r"not \[batch, position, vocabulary\]"),
    ],
)
def test_graphs_that_are_no_decoder(tmp_path, inputs, output, message):
    model = parsed(f"""g (int64[b,n] input_ids{inputs}) => (int64[b,n] {output}, int64[b,t] present)
        {{ {output} = Neg(input_ids) present = Concat<axis=1>(past, input_ids) }}""")
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(tw.Error, match=message):
        tw.LanguageModel(tmp_path)


def test_other_bad_sources(folder, monkeypatch):
    for arguments, message in [
        ([folder / "absent"], "There is no folder or file"),
        (["./absent"], "There is no folder or file"),
        ([folder / "config.json"], "neither a folder nor"),
        ([3], "a path or a hub name"),
        ([folder, "int3"], "must be 'int8', 'int4'"),
    ]:
        with pytest.raises(tw.Error, match=message):
            tw.LanguageModel(*arguments)
    monkeypatch.delitem(sys.modules, "tilewright.language.text", raising=False)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(tw.Error, match="needs the generate extra"):
        tw.LanguageModel(folder)


def test_weights_in_8_bits_stay_close(model, folder):
    exact, coarse = (
        Context(own._contexts._module).begin(PROMPT)
        for own in (model, tw.LanguageModel(folder, "int8"))
    )
    assert 0 < np.linalg.norm(coarse - exact) / np.linalg.norm(exact) < 0.05


def test_on_a_gpu(folder):
    model = tw.LanguageModel(folder, **opencl_options("Portable Computing Language"))
    for prompt in (PROMPT, [*PROMPT[:2], 9]):
        assert written(model, prompt) == greedy(prompt, 6)


def test_the_second_start_loads_no_compiler(model, folder):
    script = "import sys, tilewright as tw; next(tw.LanguageModel(sys.argv[1]).generate('a'))"
    command = [sys.executable, "-c", f"{script}; print(*sys.modules)", folder]
    loaded = subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()
    heavy = {"torch", "onnx", "huggingface_hub", "tilewright.graph", "tilewright.tuner"}
    assert not heavy.intersection(loaded)


def test_the_kept_model_is_never_stale_or_damaged(tmp_path, builds):
    def save(seed):
        (tmp_path / "data/weights").unlink(missing_ok=True)
        options = {"save_as_external_data": True, "location": "data/weights"}
        onnx.save(tiny_decoder.decoder(seed), tmp_path / "new", format="protobuf", **options)
        os.utime(tmp_path / "data/weights", (1, 1))

    def check(seed, count):
        assert written(tw.LanguageModel(tmp_path)) == greedy(PROMPT, 6, seed)
        assert len(builds) == count

    (tmp_path / "data").mkdir()
    save(0)
    (tmp_path / "new").rename(tmp_path / "model.onnx")
    check(0, 1)
    check(0, 1)
    save(1)
    check(1, 2)
    content = bytearray(builds[0].read_bytes())
    content[len(content) // 2] ^= 1
    builds[0].write_bytes(content)
    check(1, 3)


def test_a_model_beyond_the_caches_limit_is_not_kept(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    monkeypatch.setenv("TILEWRIGHT_CACHE_GB", "1e-6")
    (old := tmp_path / f"{'0' * 64}.model").write_text("old")
    assert written(tw.LanguageModel(folder)) == greedy(PROMPT, 6)
    assert list(tmp_path.iterdir()) == [old]


def test_a_cache_that_cannot_be_written_only_costs_time(folder, monkeypatch, builds):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(folder / "config.json"))
    assert written(tw.LanguageModel(folder)) == greedy(PROMPT, 6)
    assert not builds[0].parent.exists()


def test_a_repository_on_the_hub(folder, tmp_path, monkeypatch):
    names = ["config.json", "tokenizer.json", "onnx/model.onnx", "onnx/model_q4.onnx", "README.md"]

    def snapshot(_, local_files_only=False, allow_patterns=(), ignore_patterns=None):
        for name in set(names).intersection(allow_patterns):
            (tmp_path / name).parent.mkdir(exist_ok=True)
            shutil.copy(folder / os.path.basename(name), tmp_path / name)
        if local_files_only and not any(tmp_path.iterdir()):
            raise FileNotFoundError
        return str(tmp_path)

    def unknown(_):
        raise OSError("404 Not Found.\nMore words")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", unknown)
    with pytest.raises(tw.Error, match=r"owner/tiny is no folder here.*\(404 Not Found\)"):
        tw.LanguageModel("owner/tiny")
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda _: names)
    assert "".join(tw.LanguageModel("owner/tiny").generate("a", max_tokens=9)) == continued("a", 9)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", pytest.fail)
    assert written(tw.LanguageModel("owner/tiny/onnx/model.onnx")) == greedy(PROMPT, 6)


def test_the_command_prints_only_the_answer(tilewright, tmp_path):
    source = str(write_folder(tmp_path / "decoder"))
    first = tilewright("generate", source, "Hé", "--max-tokens", "12")
    assert first.out == continued("user: Hé</s>assistant: ", 12) + "\n"
    assert "Loading the weights..." in first.err
    text = continued("Hé", 20)
    second = tilewright("generate", source, "Hé", "--raw", f"--stop={text[5:8]}")
    assert (second.out, second.err) == (text.partition(text[5:8])[0] + "\n", "")
    assert "top_p must be" in tilewright("generate", "absent/", "a", "--top-p", "2", code=1).err


def test_a_chat_remembers_its_turns(tilewright, folder, monkeypatch):
    def chat(*flags):
        monkeypatch.setattr(sys, "stdin", io.StringIO("\ufeffone\r\n\ntwo"))
        return tilewright("generate", str(folder), "--max-tokens", "8", *flags).out

    opening = "user: one</s>assistant: "
    first = continued(opening, 8)
    assert chat() == f"{first}\n{continued(f'{opening}{first}</s>user: two</s>assistant: ', 8)}\n"
    first = continued("one", 8) + "\n"
    assert chat("--raw") == f"{first}{continued(f'one{first}two', 8)}\n"


def test_ctrl_c_ends_a_chat_quietly(tilewright, folder, monkeypatch):
    class Interrupted(io.StringIO):
        def readline(self):
            raise KeyboardInterrupt

    monkeypatch.setattr(sys, "stdin", Interrupted())
    assert "Traceback" not in tilewright("generate", str(folder), code=130).err
