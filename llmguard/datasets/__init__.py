"""Reads rows from JSONL, JSON, CSV and YAML files.

`scan`, `eval` and `calibrate` share one reader. A file is UTF-8, with or without a byte order mark, and `-` is standard
input. A Markdown fence around it is ignored. Column names ignore case, spaces and punctuation.

- JSONL has one object per line. Blank lines and `#` comments are skipped.
- JSON is an array of objects, an object that holds one, consecutive objects, or a data frame from Polars or pandas (any
  orientation but `values`).
- CSV is separated by commas, semicolons, tabs or `|`. Up to 50 lines above the header, empty rows and repeated headers
  are skipped. A list or an object in a cell is JSON, a Python literal or a NumPy array.
- YAML is a list, a mapping that holds one, or one document per row. Anchors and `<<` work. `no` and `007` stay text.

A boolean is `true`, `yes`, `y`, `1` or an opposite, in any case. A number may be `4.5`, `4,5`, `1,234.5`, `1 234` or
`85%`. `1,234` is rejected as ambiguous, except in an integer column, or in a file with semicolons, where the comma is
decimal. An absent key or an empty cell is missing, and `null` is a value.

An unreadable row is reported by its line. The whole file is rejected for another encoding, a YAML syntax error, or a
single JSON object that could be either a row or a table. A row, or a data frame that is stored by column or index, may
have 32 million characters. A value may have 64 levels of nesting and a million parts. A YAML file may have 64 million
characters, with its aliases expanded.
"""

from llmguard.datasets.columns import Column, InvalidRow, Row, as_text, parse_number
from llmguard.datasets.reader import read_rows

__all__ = ["Column", "InvalidRow", "Row", "as_text", "parse_number", "read_rows"]
