"""Properties of the GitHub workflow that actionlint does not check."""

import re
from pathlib import Path

WORKFLOW = (Path(__file__).parents[2] / ".github/workflows/build.yml").read_text()


def test_every_job_has_a_timeout_and_a_cache():
    jobs = re.split(r"^  \w+:$", WORKFLOW.partition("\njobs:\n")[2], flags=re.MULTILINE)[1:]
    assert jobs
    for job in jobs:
        assert "timeout-minutes:" in job and "rust-cache@" in job, job


def test_no_runner_or_action_is_retired():
    assert min(map(int, re.findall(r"ubuntu-(\d+)\.04", WORKFLOW))) >= 24
    # Earlier versions run on Node.js 20.
    assert min(map(int, re.findall(r"actions/upload-artifact@v(\d+)", WORKFLOW))) >= 6
