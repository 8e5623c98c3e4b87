"""The subcommands. Each module exposes `command`, and is imported only when it is asked for."""
