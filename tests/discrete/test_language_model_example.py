import pytest
import torch
from transformers import BertConfig, BertForMaskedLM, BertTokenizer

from examples.masked_language_model import main

WORDS = ["red", "green", "blue", "black"]
TEXT = " ".join(WORDS * 10)


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    """A tiny random BERT."""
    directory, vocabulary = (
        tmp_path_factory.mktemp("model"),
        ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS],
    )
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    BertForMaskedLM(BertConfig(vocab_size=len(vocabulary), **sizes)).save_pretrained(directory)
    indices = {token: index for index, token in enumerate(vocabulary)}
    BertTokenizer(vocab=indices, model_max_length=40).save_pretrained(directory)
    return directory


def run_example(directory, content, model, *options):
    (directory / "text.txt").write_bytes(content)
    main(
        [
            str(x)
            for x in (directory / "text.txt", "--model", model, "--length", 4, "--device", "cpu", *options)
        ]
    )


def test_fine_tuned_model_fills_in_the_text_and_loads_again(tmp_path, model_directory, capsys):
    content, options = " ".join(WORDS).encode(), ["--fill", "red [MASK] [MASK] black", "--temperature", 0]
    training_options = ["--steps", 40, "--learning-rate", 0.01, "--output", tmp_path / "tuned"]
    run_example(tmp_path, content, model_directory, *options, *training_options)
    run_example(tmp_path, content, tmp_path / "tuned", *options, "--steps", 0)
    assert capsys.readouterr().out.splitlines() == ["read 4 tokens", "red green blue black"] * 2


@pytest.mark.parametrize(
    ("content", "options"),
    [(TEXT.replace(" ", "\r\n").encode("utf-8-sig"), []), (TEXT.encode("utf-16"), ["--encoding", "utf-16"])],
    ids=["BOM and CRLF", "UTF-16"],
)
def test_file_from_windows_reads_like_a_clean_one(tmp_path, model_directory, capsys, content, options):
    run_example(tmp_path, content, model_directory, "--steps", 0, *options)
    assert capsys.readouterr().out.startswith(f"read 40 tokens\n{' '.join(WORDS * 4)} ")


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b" \n", [], "has no text"),
        ("café".encode("cp1252"), [], "pass its encoding as --encoding"),
        (TEXT.encode("utf-16-le"), [], "--encoding utf-16-le"),
        (b"red", ["--fill", "red"], "--fill must contain [MASK]"),
        (b"red", ["--length", 39], "limited to 38 tokens"),
        (b"red", ["--output", "."], "is not empty"),
    ],
)
def test_bad_input(tmp_path, model_directory, capsys, content, options, message):
    with pytest.raises(SystemExit):
        run_example(tmp_path, content, model_directory, *options)
    assert message in capsys.readouterr().err
