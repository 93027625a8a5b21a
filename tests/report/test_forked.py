import multiprocessing
import os
import signal
import sys
import time

import pytest

from toylab.errors import UserError
from toylab.forked import side_by_side

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")


def test_jobs_that_cannot_be_pickled_run_in_other_processes():
    with side_by_side([lambda n=n: (n * n, os.getpid()) for n in range(5)], workers=2) as finished:
        results = dict(finished)
    assert [results[n][0] for n in range(5)] == [0, 1, 4, 9, 16]
    assert os.getpid() not in {process for _, process in results.values()}


def refuse():
    raise UserError("No such thing.")


@pytest.mark.parametrize(
    ("job", "message"), [(refuse, "No such thing"), (lambda: os.kill(os.getpid(), signal.SIGKILL), "lack of memory")]
)
def test_a_failure_ends_the_other_workers(job, message):
    before = multiprocessing.active_children()
    with pytest.raises(UserError, match=message), side_by_side([lambda: time.sleep(1e4), job], workers=2) as finished:
        list(finished)
    assert multiprocessing.active_children() == before
