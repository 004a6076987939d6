"""`trainmark data bench --hosts`."""


def test_the_hosts_share_the_set_out_and_a_copy_in_memory_is_not_called_cold(cluster, class_folders):
    source = cluster.give(class_folders, "images")
    storage = cluster.run("data", "bench", source, "--hosts", "node1,node2", "--workers", 2)["storage"]
    assert [(each["host"], each["files"]) for each in storage["hosts"]] == [("node1", 24), ("node2", 24)]
    assert storage["size_bytes"] == sum(each.stat().st_size for each in class_folders.glob("*/*"))
    assert not storage["cold"] and "warm_reads" in [each["code"] for each in storage["warnings"]]
