"""The backend for a `postgresql://` URL. `tables.sql` describes what it stores, and `changes.sql` how."""
