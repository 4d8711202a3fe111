"""The database: its tables, and connections to SQLite or PostgreSQL."""
