import json
import random
from itertools import pairwise

import numpy as np
import pytest

from gpt2lab.checkpoints import hub
from gpt2lab.checkpoints import tokenizer as tokenizer_module
from gpt2lab.checkpoints.tokenizer import BYTE_OF_CHARACTER, read_tokenizer
from gpt2lab.errors import LabError
from gpt2lab.files import DATA, read_json, read_text

BYTES = {chr(character): byte for character, byte in BYTE_OF_CHARACTER.items()}
SMALL = BYTES | {"ab": 256, "abc": 257, "<|endoftext|>": 258}


@pytest.fixture(scope="module")
def tokenizer():
    try:
        return read_tokenizer(hub.fetch_tokenizer(hub.GPT2))
    except LabError as error:
        pytest.skip(str(error))


def write(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def tokenizer_json(**changes):
    model = {"vocab": SMALL, "merges": [["a", "b"], ["ab", "c"]]}
    return {"model": model, "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False}} | changes


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        ("He bowed gracefully.", [1544, 35737, 11542, 2759, 13]),
        ("猫", [163, 234, 104]),
        ("##", [2235]),
        ("Ready ? Go !", [35474, 5633, 1514, 5145]),
        ("a<|endoftext|>b", [64, 50256, 65]),
        ("ok 🦊", [482, 12520, 99, 232]),
        ("", []),
    ],
)
def test_known_ids(tokenizer, text, ids):
    assert tokenizer.encode(text) == ids
    assert tokenizer.decode(ids) == tokenizer.decode(np.array(ids, np.int32)) == text


def test_size_and_end_of_text(tokenizer):
    assert (len(tokenizer), tokenizer.end_of_text) == (50257, 50256)


def test_an_unfinished_character(tokenizer):
    assert tokenizer.decode([482, 12520, 99]) == "ok \ufffd"
    assert tokenizer.decode_bytes([482, 12520, 99]) == "ok 🦊".encode()[:-1]


def test_any_text_comes_back_exactly(tokenizer):
    pieces = [*" \n\r\t\0a'sZ9.é猫🦊\u0301\u00a0\ufeff", "<|endoftext|>", "<|"]
    generator = random.Random(0)
    for _ in range(300):
        text = "".join(generator.choices(pieces, k=20))
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_a_text_encoded_in_stretches_has_the_ids_of_the_whole(tokenizer, monkeypatch):
    generator = random.Random(1)
    text = "".join(generator.choices([*"  \n\n\r\t\x1c\x85a's9.é猫\u00a0", "the", "'ll"], k=20_000))
    whole = tokenizer.encode(text)
    monkeypatch.setattr(tokenizer_module, "_STRETCH", 1)
    assert tokenizer.encode(text) == whole


def test_the_sample_prose_fills_four_windows(tokenizer):
    assert len(tokenizer.encode(read_text(DATA / "prose.txt"))) >= 4200


def test_vocab_json_alone_gives_the_same_ids(tokenizer, tmp_path):
    folder = hub.fetch_tokenizer(hub.GPT2)
    has_vocab = (folder / "vocab.json").exists()
    vocab = read_json(folder / "vocab.json") if has_vocab else read_json(folder / "tokenizer.json")["model"]["vocab"]
    text = read_text(DATA / "prose.txt") + "<|endoftext|>"
    assert read_tokenizer(write(tmp_path, vocab=vocab)).encode(text) == tokenizer.encode(text)


def test_openais_names_for_the_files(tmp_path):
    (write(tmp_path, encoder=SMALL) / "vocab.bpe").write_text("#version: 0.2\na b\nab c\n")
    assert read_tokenizer(tmp_path).encode("abc") == [257]


def test_files_with_a_prefix(tmp_path):
    write(tmp_path, **{"gpt2-vocab": SMALL, "gpt2-added_tokens": {"<x>": 259}})
    (tmp_path / "gpt2-merges.txt").write_text("a b\n")
    assert read_tokenizer(tmp_path).encode("abc<x>") == [256, 99, 259]


def merged_by_the_list(word, merges):
    parts = list(word)
    while found := [(merges.index(pair), at) for at, pair in enumerate(pairwise(parts)) if pair in merges]:
        _, at = min(found)
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return parts


@pytest.mark.parametrize("seed", range(10))
def test_only_the_listed_merges_make_tokens(tmp_path, seed):
    """Random merges leave many tokens out of reach, as those that are appended to a trained list do."""
    generator, vocabulary, tokens, merges = random.Random(seed), dict(BYTES), list("abc"), []
    while len(merges) < 40:
        pair = tuple(generator.choices(tokens[: generator.randint(3, len(tokens))], k=2))
        if (token := "".join(pair)) not in vocabulary:
            vocabulary[token] = len(vocabulary)
            tokens.append(token)
            merges += [pair] * (generator.random() < 0.9)
    model = {"vocab": vocabulary, "merges": merges}
    tokenizer = read_tokenizer(write(tmp_path, tokenizer=tokenizer_json(model=model)))
    for word in *tokens, *("".join(generator.choices(tokens, k=3)) for _ in range(50)):
        assert tokenizer.encode(word) == [vocabulary[part] for part in merged_by_the_list(word, merges)]
    assert tokenizer.decode(vocabulary[token] for token in tokens) == "".join(tokens)


@pytest.mark.parametrize(
    ("settings", "text", "ids"),
    [
        ({"additional_special_tokens": ["<x>"]}, "<x>", [259]),
        ({"extra_special_tokens": {"image_token": "<x>"}}, "<x>", [259]),
        ({"pad_token": "<pad>", "eos_token": "</s>", "bos_token": "<s>"}, "<s></s><pad>", [260, 261, 262]),
        ({"eos_token": {"content": "<x>", "lstrip": True}}, "\x1c <x>", [28, 259]),
        ({"pad_token": "<x>", "split_special_tokens": True}, "<x>", [*b"<x>"]),
        ({"pad_token": "<x>", "added_tokens_decoder": {"260": {"content": "a<x"}}}, "a<x>a<x", [97, 259, 260]),
    ],
)
def test_special_tokens_are_those_of_transformers(tmp_path, settings, text, ids):
    assert read_tokenizer(write(tmp_path, vocab=SMALL | {"<x>": 259}, tokenizer_config=settings)).encode(text) == ids


@pytest.mark.parametrize("text", [None, b"bytes", ["a"], "half a pair \ud83e"])
def test_only_unicode_text_is_encoded(tokenizer, text):
    with pytest.raises(LabError, match=r"a str|Unicode"):
        tokenizer.encode(text)


@pytest.mark.parametrize("ids", [[-1], [50257], [1.0], [True], [[1]], "text", 5])
def test_only_token_ids_are_decoded(tokenizer, ids):
    with pytest.raises(LabError, match="token id"):
        tokenizer.decode(ids)


@pytest.mark.parametrize("layout", ["tokenizer.json", "vocab.json"])
def test_added_tokens_are_whole_and_the_longest_wins(tmp_path, layout):
    added = {"<x>": 259, "<x> 猫": 260}
    if layout == "vocab.json":
        write(tmp_path, vocab=SMALL, added_tokens=added)
    else:
        write(tmp_path, tokenizer=tokenizer_json(added_tokens=[{"content": k, "id": v} for k, v in added.items()]))
    tokenizer = read_tokenizer(tmp_path)
    assert tokenizer.encode("abc<x> 猫ab<x>") == [257, 260, 256, 259]
    assert tokenizer.decode([257, 260, 256, 259]) == "abc<x> 猫ab<x>"
    assert (len(tokenizer), tokenizer.end_of_text) == (261, 258)


@pytest.mark.parametrize("layout", ["tokenizer.json", "vocab.json"])
@pytest.mark.parametrize(
    ("flag", "ids"),
    [("lstrip", [259, 32, 97, 259]), ("rstrip", [32, 259, 97, 259]), ("single_word", [32, 259, 32, 97, 120, 121])],
)
def test_the_flags_of_an_added_token_are_obeyed(tmp_path, layout, flag, ids):
    token = {"content": "xy", flag: True}
    if layout == "vocab.json":
        write(tmp_path, vocab=SMALL, tokenizer_config={"added_tokens_decoder": {"259": token}})
    else:
        write(tmp_path, tokenizer=tokenizer_json(added_tokens=[token | {"id": 259}]))
    assert read_tokenizer(tmp_path).encode(" xy axy") == ids


@pytest.mark.parametrize(("neighbour", "is_found"), [("²", True), ("\u0301", False), ("é", False), ("-", True)])
def test_a_single_word_ends_where_it_does_in_transformers(tmp_path, neighbour, is_found):
    write(tmp_path, tokenizer=tokenizer_json(added_tokens=[{"content": "xy", "single_word": True, "id": 259}]))
    assert (259 in read_tokenizer(tmp_path).encode(f"xy{neighbour}")) == is_found


def test_ignore_merges_is_refused_only_where_it_would_change_the_tokens(tmp_path):
    content = tokenizer_json()
    content["model"]["ignore_merges"] = True
    assert read_tokenizer(write(tmp_path, tokenizer=content)).encode("abc") == [257]
    content["model"]["merges"].pop()
    with pytest.raises(LabError, match="ignore_merges, and tokens such as 'abc'"):
        read_tokenizer(write(tmp_path, tokenizer=content))


def test_adding_a_token_that_spells_a_byte_leaves_that_byte_usable(tmp_path):
    tokenizer = read_tokenizer(write(tmp_path, vocab=SMALL, added_tokens={"é": 0xE9}))
    assert tokenizer.encode("é門") == [0xE9, *"門".encode()]


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer": tokenizer_json(pre_tokenizer={"type": "ByteLevel", "add_prefix_space": True})},
        {"vocab": SMALL, "tokenizer_config": {"add_prefix_space": True}},
    ],
)
def test_a_prefix_space_is_obeyed(tmp_path, files):
    assert read_tokenizer(write(tmp_path, **files)).encode("a<|endoftext|> b") == [32, 97, 258, 32, 98]


@pytest.mark.parametrize("token", ["</s>", {"content": "</s>"}])
def test_a_fine_tuned_end_of_text_is_obeyed(tmp_path, token):
    write(tmp_path, vocab=SMALL, added_tokens={"</s>": 259}, tokenizer_config={"eos_token": token})
    assert read_tokenizer(tmp_path).end_of_text == 259


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"vocab": {"a": 0}}, "256 bytes"),
        ({"vocab": SMALL | {"far": 900}}, "gaps"),
        ({"tokenizer": {}}, "damaged"),
        ({"tokenizer": tokenizer_json(normalizer={"type": "Lowercase"})}, "normalizer"),
        ({"tokenizer": tokenizer_json(pre_tokenizer={"type": "ByteLevel", "use_regex": False})}, "pre_tokenizer"),
        ({"tokenizer": tokenizer_json(model={"end_of_word_suffix": "</w>"})}, "where a word ends"),
        ({"vocab": SMALL | {" ": 259}}, "same bytes"),
        ({"vocab": SMALL, "added_tokens": {"": 259}}, "empty"),
        ({"tokenizer": tokenizer_json(model={"vocab": SMALL, "merges": ["ab c", "a b"]})}, "order of its merges"),
    ],
)
def test_a_tokenizer_that_would_give_wrong_ids_is_refused(tmp_path, files, cause):
    with pytest.raises(LabError, match=cause):
        read_tokenizer(write(tmp_path, **files))


def test_a_million_spaces_are_refused(tokenizer):
    with pytest.raises(LabError, match="white space"):
        tokenizer.encode(" " * 1_100_000 + "a")
