"""Each host unpacks Parquet files for itself."""

import shlex

from parquet_sets import as_parquet

FLAGS = shlex.split("--device-type cpu --model tiny --image-size 32 --batch-size 4 --steps 3 --warmup 1")


def test_two_hosts_train_on_compressed_parquet(cluster, two_splits, tmp_path):
    source = cluster.give(as_parquet(two_splits, tmp_path / "download"), "parquet")
    hosts = ("--hosts", "node1,node2", "--devices", 1)
    [case] = cluster.run("bench", *FLAGS, *hosts, "--repeats", 1, "--data", source, "--out", "out")["cases"]
    assert (case["status"], case["nodes"]) == ("ok", 2)
    assert (case["data"]["format"], case["data"]["images"]) == ("parquet", 50)
