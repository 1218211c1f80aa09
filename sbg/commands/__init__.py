"""One module for each subcommand of `sbg`, each with a click `command`."""
