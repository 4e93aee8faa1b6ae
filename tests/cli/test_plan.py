import json

import pytest

from shardwise.cli import main
from tests.models import LLAMA_70B


def run(path, *flags):
    return main(["plan", "--model", str(path), "--world-size", "1024", *flags])


@pytest.mark.slow
def test_a_70_billion_parameter_config(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    assert run(tmp_path / "config.json", "--memory", "80GB", "--seq-len", "1024", "--precision", "bf16") == 0
    heading, columns, stage_3, *others, verdict = capsys.readouterr().out.splitlines()
    assert heading.startswith("70,553,706,496 parameters")
    assert columns.split()[:5] == ["stage", "recompute", "weights", "gradients", "optimizer"]
    # An even share is 275.6 MB. Each of 80 blocks pads a rank's slice by 240 elements, to a multiple of 256.
    assert stage_3.split()[:8] == ["3", "none", "275.7", "MB", "275.7", "MB", "551.4", "MB"]
    assert len(others) == 7
    assert verdict.startswith("The fastest in 80.0 GB is stage 3")


@pytest.mark.parametrize(
    ("config", "message"),
    [("{", "has no readable config"), ('{"model_type": "vit"}', "not a language model"), ("[]", "no readable config")],
)
def test_a_bad_config_is_one_line(tmp_path, capsys, config, message):
    (tmp_path / "config.json").write_text(config)
    assert run(tmp_path) == 1
    assert message in capsys.readouterr().err
