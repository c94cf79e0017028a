"""A session's append-only history: a type for each record, the writer, and the one reader."""
