import pytest

from tests.rewards_support import score
from trimtab import InputError


@pytest.mark.parametrize(("args", "buffer"), [({}, 4), ({"buffer": 1}, 1), ({"buffer": 8}, 8), ({"buffer": 20}, 20)])
def test_the_penalty_is_dapos(args, buffer):
    def expected(length):
        if length <= 20 - buffer:
            return 0
        return (20 - buffer - length) / buffer if length <= 20 else -1

    episodes, _ = score({"use": "overlong", "args": args}, ["x" * size for size in range(1, 25)], max_new_tokens=20)
    assert [episode.reward for episode in episodes] == [expected(size) for size in range(1, 25)]


@pytest.mark.parametrize("args", [{"buffer": 0}, {"buffer": 21}, {"buffer": 0.5}, {"buffer": True}, {"bufer": 4}])
def test_a_buffer_that_could_not_work_is_refused(args):
    with pytest.raises(InputError, match=r"reward overlong: args\.buf"):
        score({"use": "overlong", "args": args}, max_new_tokens=20)
