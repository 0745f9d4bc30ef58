"""The server side of the enrollment protocol: join, renew and leave."""
