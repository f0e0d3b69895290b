"""The script is one file: it needs nothing else of the project, and importing it does nothing."""

import os
import shutil
import sys

from golf_runs import SCRIPT, Job, assert_identical, command, execute

IMPORT = """
import logging, os, random, signal, sys, threading
import numpy, torch

def state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    modes = torch.get_default_dtype(), torch.get_float32_matmul_precision(), torch.get_num_threads()
    seeds = torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[1].tolist()
    return handlers, modes, seeds, threading.active_count(), os.listdir()

before, sockets = state(), []
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.bind") and sockets.append(event))
import train_gpt_golf
assert state() == before and not sockets
assert not torch.cuda.is_initialized() and not torch.distributed.is_initialized()
"""


def test_a_copy_runs_in_an_empty_folder(tmp_path, golf_data, unbroken):
    job = Job(tmp_path, golf_data)
    shutil.copy(SCRIPT, tmp_path / "train_gpt.py")
    execute(command(script="train_gpt.py"), tmp_path, job.variables()).succeeded()
    assert sorted(os.listdir(tmp_path)) == ["logs", "train_gpt.py"]
    assert_identical(job.state(), unbroken.state())
    assert job.result()["val_bpb"] == unbroken.result()["val_bpb"]


def test_importing_does_nothing(tmp_path):
    variables = {"PYTHONPATH": str(SCRIPT.parent), "ITERATIONS": "not a number", "RANK": "0", "WORLD_SIZE": "2"}
    outcome = execute([sys.executable, "-c", IMPORT, "--not-a-flag"], tmp_path, variables)
    assert outcome == ([0], "", "")
