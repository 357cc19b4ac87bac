"""What the tests of `distill` share."""

import json
import subprocess
import sys

from checkpoints import write_byte_tokenizer, write_model

SMALL = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}


def small_model(folder, family="llama", **settings):
    """A model that trains in seconds."""
    return write_byte_tokenizer(write_model(folder, family, **(SMALL | settings)))


def distill_in_two_processes(*arguments):
    """Runs the command under torchrun, and returns its report."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--standalone"]
    command = [*launcher, "--nproc-per-node=2", "-m", "halfweight", "distill", *map(str, arguments), "--json"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)
