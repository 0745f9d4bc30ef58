"""The fleet's certificate authority, revocation and key rotation."""
