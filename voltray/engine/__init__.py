"""The runtime's logic as plain Python: it is handed its clock and its neighbours, and knows nothing of Ray."""
