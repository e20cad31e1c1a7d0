"""The `arax` command. Thin: each subcommand imports what it needs, and holds no logic of the server's."""
