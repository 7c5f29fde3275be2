"""The command line. `main` ties the commands together; `views` draws for a terminal; `source` and `files` read."""
