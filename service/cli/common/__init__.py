"""What the commands share: flags, the connection, files, output and exit codes."""
