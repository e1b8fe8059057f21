"""The `dsv4-patch` command and what its subcommands run."""
