"""Creating, running, backing up and restoring a coordinator."""
