"""The medium script is one file: it needs nothing else of the project, and importing it does nothing."""

import os
import shutil

from medium_runs import SCRIPT, Job, command
from runs import assert_identical, execute, import_in

import train_gpt_medium as medium


def test_a_copy_runs_in_an_empty_folder(tmp_path, bpe_data, medium_unbroken):
    job = Job(tmp_path, bpe_data)
    shutil.copy(SCRIPT, tmp_path / "train_gpt.py")
    execute(command(script="train_gpt.py"), tmp_path, job.variables()).succeeded()
    assert sorted(os.listdir(tmp_path)) == ["logs", "train_gpt.py"]
    assert_identical(job.state(), medium_unbroken.state())


def test_importing_does_nothing(tmp_path):
    assert import_in(tmp_path, medium) == ([0], "", "")
