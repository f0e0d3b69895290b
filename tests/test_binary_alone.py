"""The script is one file: it needs nothing else of the project, and importing it does nothing."""

import os
import shutil

from binary_runs import SCRIPT, Job, assert_same_run, command
from runs import execute, import_in

import train_gpt_binary as binary


def test_a_copy_runs_in_an_empty_folder(tmp_path, golf_data, binary_unbroken):
    job = Job(tmp_path, golf_data)
    shutil.copy(SCRIPT, tmp_path / "train_gpt.py")
    execute(command(script="train_gpt.py"), tmp_path, job.variables()).succeeded()
    assert sorted(os.listdir(tmp_path)) == ["logs", "train_gpt.py"]
    assert_same_run(job, binary_unbroken)


def test_importing_does_nothing(tmp_path):
    assert import_in(tmp_path, binary) == ([0], "", "")
