import re

import pytest

from fmkernels.cli.main import main


def test_demo_finds_both_modes(tmp_path, capsys):
    assert main(["demo", "--steps", "500", "--output", str(tmp_path / "demo.png")]) == 0
    assert 42 < float(re.search(r"left mode ([\d.]+)%", capsys.readouterr().out)[1]) < 58
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "option", [["--steps", "0"], ["--output", "missing/demo.png"], ["--device", "abacus"]]
)
def test_demo_rejects_invalid_options_before_training(option, capsys):
    with pytest.raises(SystemExit):
        main(["demo", *option])
    assert option[0] in capsys.readouterr().err
