"""What is recorded about each test item."""

from typing import Any

import pyarrow as pa

ITEMS = "items.parquet"
METRICS = ("acc", "acc_norm")

SCHEMA = pa.schema(
    {
        "row": pa.int64(),
        "row_hash": pa.string(),
        "group": pa.string(),
        "skipped": pa.string(),
        "mode": pa.string(),
        "shots": pa.int64(),
        "acc": pa.float64(),
        "acc_norm": pa.float64(),
        "label": pa.int64(),
        "choice": pa.int64(),
        "log_probabilities": pa.list_(pa.float64()),
        "output": pa.string(),
        "answer": pa.string(),
        "unparsed": pa.bool_(),
        "cut_off": pa.bool_(),
        "cut": pa.bool_(),
    }
)

# Some of the schema's columns. The others are null.
Item = dict[str, Any]
