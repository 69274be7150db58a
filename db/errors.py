"""What the database layer raises."""


class DatabaseError(RuntimeError):
    """A database cannot be read or written. The message names it and the cause, and holds no password."""


class SetupError(DatabaseError):
    """It is a folder, has another schema, or lacks its driver. Waiting will not help."""
