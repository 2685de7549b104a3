"""The fluent interface, which builds a plan."""
