import pytest

from faults.pipelines import KINDS
from faults.trial import Trial, proxied_kafka

QUICK_FAULTS = ("kill_actor", "kill_driver", "restart_broker", "cut_connections", "pause_voltdb", "fail_file_writes")


@pytest.fixture(scope="module")
def broker():
    with proxied_kafka() as pair:
        yield pair


@pytest.mark.timeout(600)
@pytest.mark.parametrize("kind", KINDS)
def test_a_few_faults_lose_nothing(kind, broker, voltdb, tmp_path):
    assert Trial(kind, 1, tmp_path, *broker, voltdb).run(3, QUICK_FAULTS).total() == 3
