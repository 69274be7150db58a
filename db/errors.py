"""What the database layer raises."""


class DatabaseError(RuntimeError):
    """A database cannot be read or written. The message names it and the cause, and holds no password."""


class SetupError(DatabaseError):
    """The database has another schema, or its driver is not installed. Waiting will not help."""
