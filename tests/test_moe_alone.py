"""The script is one file: it needs nothing else of the project, and importing it does nothing."""

import os
import shutil

from moe_runs import SCRIPT, Job, assert_same_run, command
from runs import execute, import_in

import train_moe as moe


def test_a_copy_runs_in_an_empty_folder(tmp_path, golf_data, moe_unbroken):
    job = Job(tmp_path, golf_data)
    shutil.copy(SCRIPT, tmp_path / "mine.py")
    execute(command(script="mine.py"), tmp_path, job.variables()).succeeded()
    assert sorted(os.listdir(tmp_path)) == ["logs", "mine.py"]
    assert_same_run(job, moe_unbroken)


def test_importing_does_nothing(tmp_path):
    assert import_in(tmp_path, moe) == ([0], "", "")
