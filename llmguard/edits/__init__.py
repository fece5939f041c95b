"""What a user changed in a model's output.

Every call stores a fingerprint of its output. For text, it is a 4-byte hash. For JSON, it also has the document's
shape, a hash of each key and a 16-bit hash of each value, salted with the call's id. A field's edit is missed once in
65,536 times, though the call still counts as edited. Past 16 KB of fingerprint (about 8,000 values), 64 levels of
nesting or 1,000,000 characters, only the whole output is compared.

A key can be user data, as in `{"owes": {"jane_doe": 3}}`. So in the `field` label, list indexes become `*`, and so does
any key that is not a known field name. With a schema, a key is known if the schema names it. Without one, it is known
if the workflow's `required` names it, or if it is an identifier that recurs in 10 calls by 5 users. Four calls without
a `user_id` or `session_id` count as one user.
"""

from llmguard.edits.comparison import (
    Edits,
    Snapshot,
    as_text,
    compare_values,
    compute_edit_distance,
    create_snapshot,
    flatten_leaves,
)
from llmguard.edits.fingerprints import KeySet, compare_with_fingerprints, compute_fingerprints, get_schema_names

__all__ = [
    "Edits",
    "KeySet",
    "Snapshot",
    "as_text",
    "compare_values",
    "compare_with_fingerprints",
    "compute_edit_distance",
    "compute_fingerprints",
    "create_snapshot",
    "flatten_leaves",
    "get_schema_names",
]
