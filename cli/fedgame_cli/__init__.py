"""The `fedgame-edge` command. Each command imports its dependencies when called, which keeps start-up fast."""
