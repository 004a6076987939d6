"""The formats of a data set. It is light to import, as `--help` and reports need it."""

FOLDERS = "folders"
FLAT = "flat"  # images that are in no class folder
PARQUET = "parquet"

# Each name is a module of trainmark.data.formats that defines FORMAT, and has its title here.
# In a folder with several formats the first wins, since TFRecords are often kept beside a tar of themselves.
SHARD_FORMATS = {
    "tfrecord": "TFRecords",
    "webdataset": "WebDataset shards",
    PARQUET: "Parquet files",
    "recordio": "RecordIO files",
}
READ_ONLY_FORMATS = (PARQUET, "recordio")
FORMAT_NAMES = {FOLDERS: "class folders", FLAT: "images without classes", **SHARD_FORMATS}
