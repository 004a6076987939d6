"""`trainmark accept` on the hosts that a real Slurm gives it."""

import pytest

FLAGS = ("--model=tiny", "--image-size=32", "--batch-size=4", "--duration=2", "--checks=sdc")


@pytest.mark.parametrize(
    ("flags", "under"),
    [
        (("--launcher=slurm",), ("salloc", "--quiet", "--nodelist=node[2,3]")),
        (("--launcher=slurm", "--nodes=2", "--launcher-options=--exclude=node1,node4"), ()),
    ],
    ids=["srun", "sbatch"],
)
def test_it_tests_every_host_of_the_allocation(cluster, flags, under):
    cluster.start_slurm()
    verdict = cluster.run("accept", "--device-type=cpu", *FLAGS, *flags, under=under)
    assert verdict["passed"] and verdict["launcher"] == "slurm"
    found = {(row["host"], row["status"]) for row in verdict["checks"] if row["name"] == "sdc"}
    assert found == {("node2", "pass"), ("node3", "pass")}
