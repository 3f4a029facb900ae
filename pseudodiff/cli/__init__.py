"""The `pseudodiff` command: its arguments, its subcommands and their output files."""
