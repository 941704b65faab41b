"""The public API, in a job of one and on machines of unequal size."""

import pytest
from processes import Cluster, run, script
from verdicts import Verdicts, checks_in


@pytest.fixture(scope="module", params=["alone", "machines of 2 and 1"])
def verdicts(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    command = script("api_checks.py", folder)
    if request.param == "alone":
        return Verdicts(folder, 1, run(command).stderr)
    with Cluster(folder, servers=2, PSRT_COMPRESSION="bf16", PSRT_TIMEOUT=30) as cluster:
        cluster.worker(0, command, BYTEPS_LOCAL_SIZE=2), cluster.worker(1, command, DMLC_NODE_HOST="127.0.0.2")
        cluster.start("server"), cluster.start("server", DMLC_NODE_HOST="127.0.0.3"), cluster.start("scheduler")
        codes = [role.wait(200) for role in cluster.roles]
        output = "".join(role.output for role in cluster.roles)
        assert codes == [0] * 5, output
        return Verdicts(folder, 3, output)


@pytest.mark.parametrize("check", checks_in("api_checks.py"))
def test_api(verdicts, check):
    verdicts.assert_passed(check)
