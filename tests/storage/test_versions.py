from concurrent.futures import ThreadPoolExecutor

import pytest

from tf_idp.storage.versions import publish_next_version


def write(folder):
    (folder / "file").write_text("whole")


def test_numbers_follow_the_highest_and_races_get_one_each(tmp_path):
    for name in "9", "10", "notes", "²":
        (tmp_path / name).mkdir()
    with ThreadPoolExecutor(8) as pool:
        versions = list(pool.map(lambda _: publish_next_version(tmp_path, write), range(16)))
    assert sorted(int(each.name) for each in versions) == list(range(11, 27))


def test_a_failed_write_leaves_nothing(tmp_path):
    def fail(folder):
        write(folder)
        raise OSError("No space left on device")

    with pytest.raises(OSError, match="No space"):
        publish_next_version(tmp_path, fail)
    assert not list(tmp_path.iterdir())
