"""Writing class folders as Hugging Face's Parquet files."""

import json
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet

REVISION = "49e2ee26f3810fb5a7536bbf732a7b07389a47b5"


def write_parquet(path, rows, names=None, **options):
    """A row is a name, bytes and a label."""
    image = pyarrow.struct({"bytes": pyarrow.binary(), "path": pyarrow.string()})
    features = {"label": {"names": names, "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if names else None
    table = pyarrow.Table.from_pylist(
        [{"image": {"bytes": content, "path": name}, "label": label} for name, content, label in rows],
        pyarrow.schema({"image": image, "label": pyarrow.int64()}, metadata),
    )
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(table, path, **{"row_group_size": 3} | options)
    return Path(path)


def as_parquet(root, dest, shards=3, is_mixed=True, has_names=True, **options):
    """With a test split, whose labels are -1."""
    classes = sorted(folder.name for folder in (root / "train").iterdir())
    for split, name, count in [("train", "train", shards), ("val", "validation", 1), ("val", "test", 1)]:
        files = sorted((root / split).glob("*/*"))
        files = (
            [files[each] for each in np.random.default_rng(1).permutation(len(files))] if is_mixed else files
        )
        rows = [
            (file.name, file.read_bytes(), -1 if name == "test" else classes.index(file.parent.name))
            for file in files
        ]
        for shard in range(count):
            part = rows[len(rows) * shard // count : len(rows) * (shard + 1) // count]
            path = dest / f"data/{name}-{shard:05}-of-{count:05}.parquet"
            write_parquet(path, part, classes if has_names else None, **options)
    return dest


def as_hub_cache(download, cache):
    """Moves the files to `blobs`, and links them from a snapshot."""
    repository = cache / "datasets--ILSVRC--imagenet-1k"
    for folder in ("blobs", "refs", "snapshots/older", f"snapshots/{REVISION}/data"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text(REVISION)
    for number, file in enumerate(sorted((download / "data").iterdir())):
        file.rename(repository / f"blobs/{number:064x}")
        (repository / "snapshots" / REVISION / "data" / file.name).symlink_to(f"../../../blobs/{number:064x}")
    return repository
