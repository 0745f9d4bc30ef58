"""The commands that run on a site's gateway."""
