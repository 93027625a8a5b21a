"""Which of a user's code is known to be at work, as files are edited and run again in one process."""

import hashlib
import sys

import pytest

import toylab
from toylab import user_code

pytestmark = pytest.mark.usefixtures("forget_registered")
BLOCK = "import toylab\n@toylab.register\nclass Gain(toylab.Block):\n    gain = {}\n"


def sha(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.fixture
def importable(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for name in [name for name in sys.modules if name.startswith("my_")]:
        del sys.modules[name]


def test_only_the_version_that_ran_last_is_at_work(tmp_path):
    file, identities, hashes = tmp_path / "gain.py", [], []
    for gain in (1, 2, 1):
        file.write_text(BLOCK.format(gain))
        user_code.run_file(file)
        identities.append(user_code.identity())
        hashes.append(sha(file))
        assert user_code.file_hashes() == [sha(file)]
    assert identities[0] == identities[2] != identities[1]
    assert user_code.absent(hashes) == {hashes[1]}

    (tmp_path / "other.py").write_text(BLOCK.format(3))
    user_code.run_file(tmp_path / "other.py")
    assert user_code.absent(hashes) == set(hashes)


def test_an_edit_to_an_imported_module_is_run_and_seen(importable):
    (importable / "my_lab").mkdir()
    sources = {
        "code.py": "import json, torch, my_library\nfrom my_lab.gains import GAIN\ndef later():\n    import my_late\n"
        + BLOCK.format("GAIN"),
        "my_lab/__init__.py": "# A package.\n",
        "my_lab/gains.py": "from .base import ONE as GAIN\n",
        "my_lab/base.py": "ONE = 1\n",
        "my_late.py": "LATE = 1\n",
    }
    (importable / "my_library-1.dist-info").mkdir()
    others = {
        "my_lab/unused.py": "UNUSED = 1\n",
        "my_library.py": "",
        "my_library-1.dist-info/RECORD": "my_library.py,,",
    }
    for name, source in (sources | others).items():
        (importable / name).write_text(source)
    user_code.run_file(importable / "code.py")
    stored, identity = user_code.file_hashes(), user_code.identity()
    assert stored == sorted(sha(importable / name) for name in sources)

    before = sha(importable / "my_lab/base.py")
    (importable / "my_lab/base.py").write_text("ONE = 2\n")  # As long as it was, and within the same second.
    user_code.run_file(importable / "code.py")
    assert sys.modules["my_lab.gains"].GAIN == 2
    assert user_code.absent(stored) == {before} and user_code.identity() != identity


def test_a_study_that_is_registered_again_changes_only_what_depends_on_studies():
    of_all, of_studies = set(), set()
    for number in (1, 2):
        toylab.register(type("Same", (), {"__name__": "same", "__call__": lambda *_, number=number: number})())
        of_all.add(str(user_code.identity()))
        of_studies.add(str(user_code.identity_of_studies()))
    assert (len(of_all), len(of_studies)) == (1, 2) and user_code.has_live_studies()
