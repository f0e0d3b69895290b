"""Fixtures that several test files share."""

import shutil

import pytest
import torch

pytest.register_assert_rewrite("golf_runs", "kernel_checks")

from golf_runs import Job, write_data  # noqa: E402

torch.set_num_threads(1)  # the tests run side by side, on tensors too small to share out


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def golf_data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("golf_data"))


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory, golf_data):
    """A finished run of one process, to read and compare with."""
    return Job(tmp_path_factory.mktemp("unbroken"), golf_data).train()


@pytest.fixture
def job(tmp_path, golf_data):
    """A run that has not started, with a copy of the data that the test may change."""
    return Job(tmp_path, shutil.copytree(golf_data, tmp_path / "data"))


@pytest.fixture
def finished(job, unbroken):
    """A copy of the finished run that the test may change."""
    shutil.copytree(unbroken.home / "logs", job.home / "logs")
    return job
