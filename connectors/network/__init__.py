"""Plain TCP and UDP, syslog, and what the connectors to network servers share."""
