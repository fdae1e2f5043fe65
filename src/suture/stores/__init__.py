"""What a role can be bound to: files, a database file or a server."""
