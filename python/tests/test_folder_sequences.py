"""No sequence of packing, saving, updating, deleting and killing loses a model. folder_sequences.py has the rules.

WELTER_TEST_SEEDS sets the number of sequences. Each takes about a second.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

SEEDS = int(os.environ.get("WELTER_TEST_SEEDS", "8"))
KINDS = ("save", "save_bundle", "save_delta", "pack", "delta", "unpack", "pack_in_place", "unpack_in_place", "update")


def test_a_model_stays_readable_unless_the_user_deleted_it_or_a_base_that_they_named(tmp_path):
    here, switch = Path(__file__).parent, tmp_path / "kill_switch.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", switch, here / "kill_switch.c", "-ldl"], check=True)
    settings = {"LD_PRELOAD": str(switch), "TMPDIR": str(tmp_path), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, here / "folder_sequences.py", "0", str(SEEDS)]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    outcomes = json.loads(done.stdout)
    assert "failed seeds" not in outcomes, done.stderr
    assert {f"{kind} done" for kind in KINDS} <= outcomes.keys()
    assert sum(outcomes.get(f"{kind} killed", 0) for kind in KINDS) >= 2 * SEEDS
