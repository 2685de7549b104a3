"""What connectors build on: batches, options, contracts, formats and windows."""
