"""Files as sources and sinks, and the formats that belong to files."""
